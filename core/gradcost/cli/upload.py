"""`gradcost upload`."""

from argparse import Namespace

from gradcost.client import Client


def upload(options: Namespace) -> None:
    """It succeeds once the profile is stored, even that of a job which failed."""
    with Client(options.url) as client:
        job = client.upload_profile(options.file).state()
    failed = f" (failed: {job.error.kind})" if job.error else ""
    address = f"Job {job.id}{failed}: {client.url}/jobs/{job.id}"
    print(job.model_dump_json() if options.json else address)
