"""A job's page as one file, which opens without a server."""

import base64
import hashlib

from markupsafe import Markup

from gradcost.profile import Profile
from gradcost.report.html.page import profile_view
from gradcost.report.html.templating import STATIC, chart_library, make_environment
from gradcost.schema.job import Failure

_SCRIPTS = ("theme.js", "page.js", "charts.js", "modules.js", "functions.js")


def standalone_page(
    profile: Profile, failure: Failure | None = None, log: str = "", uploaded: bool = False
) -> str:
    files = [chart_library(), *(STATIC / name for name in _SCRIPTS)]
    # Read as text, so that line ends are those that the browser will hash.
    scripts = [file.read_text(encoding="utf-8").replace("</script", r"<\/script") for file in files]
    hashes = (base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in scripts)
    allowed = " ".join(f"'sha256-{digest}'" for digest in hashes)
    template = make_environment().get_template("standalone.html")
    return template.render(
        **profile_view(profile),
        failure=failure,
        log=log,
        uploaded=uploaded,
        policy=f"default-src 'none'; script-src {allowed}; style-src 'unsafe-inline'; "
        "img-src data: blob:; base-uri 'none'; form-action 'none'",
        style=Markup((STATIC / "style.css").read_text(encoding="utf-8")),
        scripts=[Markup(script) for script in scripts],
    )
