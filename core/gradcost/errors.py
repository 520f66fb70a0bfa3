"""Every error that gradcost raises on purpose. `kind` is its name in JSON."""


class GradcostError(Exception):
    kind = "internal_error"


class SpecError(GradcostError, ValueError):
    """The spec asks for something that cannot be done."""

    kind = "invalid_spec"


class SpecTooLargeError(SpecError):
    kind = "too_large"


class MissingExtraError(GradcostError):
    """The model or a technique needs a library that is not installed."""

    kind = "missing_extra"

    @classmethod
    def of(cls, library: str, extra: str) -> "MissingExtraError":
        return cls(
            f"This job needs {library}, which comes with gradcost[{extra}]. "
            f'In the gradcost checkout, run: pip install ".[{extra}]"'
        )


class UnsupportedTorchError(GradcostError):
    """The installed torch lacks a private name that gradcost needs."""

    kind = "unsupported_torch"


class HubError(GradcostError):
    """The Hugging Face Hub did not give a model's config."""

    kind = "hub_error"


class RecordingError(GradcostError):
    """The recorder cannot give right numbers here, so it gives none."""

    kind = "unmeasurable"


class EstimateError(GradcostError):
    """The step depends on something that only running it tells."""

    kind = "not_estimable"
    # For a spec. A fit that measures its candidates instead leaves this out.
    WAY_OUT = "Measure it for real, without --estimate or --gpu, at a size that fits."


class CheckpointError(GradcostError):
    """A checkpoint plan cannot be made, loaded or followed."""

    kind = "checkpoint_error"


class BudgetError(CheckpointError):
    """No plan keeps the step within its budget."""

    kind = "over_budget"

    def __init__(self, message: str, lowest_peak_bytes: int | None = None) -> None:
        super().__init__(message)
        self.lowest_peak_bytes = lowest_peak_bytes


class BudgetWarning(UserWarning):
    """A step under `auto_checkpoint` is over its budget, or may be."""


class CurvatureError(GradcostError):
    """The curvature that was asked for is not defined on this model, or would not fit."""

    kind = "curvature_error"


class PipelineError(GradcostError):
    """The model cannot be split, or its stages cannot run as they were asked to."""

    kind = "pipeline_error"


class ChunkedLossError(GradcostError):
    """`chunked_loss` cannot use its arguments, or can no longer compute logits that it put off."""

    kind = "chunked_loss_error"


class ChunkedLossWarning(UserWarning):
    """`chunked_loss` had no effect, or the logits were held whole after all."""


class SlicingWarning(UserWarning):
    """The slices of a batch may not give the whole batch's gradients."""


class SourceError(GradcostError):
    """A model's code did not come from the commit that was to be measured."""

    kind = "wrong_source"


class BundleError(GradcostError):
    """A source bundle is damaged, or could write outside its folder."""

    kind = "invalid_bundle"


class BundleTooLargeError(BundleError):
    kind = "too_large"


class GitError(GradcostError):
    """git cannot give the commits that are to be compared."""

    kind = "git_error"


class SettingError(GradcostError):
    """A flag or an environment variable has an unusable value."""

    kind = "invalid_setting"


class RequestError(GradcostError):
    """A request to the service has an unusable parameter."""

    kind = "invalid_request"


class NotFoundError(GradcostError):
    kind = "not_found"


class ConflictError(GradcostError):
    """The request does not suit the state that the job is in."""

    kind = "conflict"


class StoreError(GradcostError):
    """The database cannot be used."""

    kind = "unavailable"


class DiskFullError(StoreError):
    kind = "disk_full"


class AccessError(GradcostError):
    """The request has no token that is valid."""

    kind = "unauthorized"


class ForbiddenError(GradcostError):
    """The request's token may not do this."""

    kind = "forbidden"


class LimitError(GradcostError):
    """The request would be taken later."""

    kind = "rate_limited"

    def __init__(self, message: str, retry_seconds: float = 5) -> None:
        super().__init__(message)
        self.retry_seconds = retry_seconds


class QueueFullError(LimitError):
    kind = "queue_full"


class ServiceError(GradcostError):
    """The service refused a request, or could not be reached (`status` is then None)."""

    def __init__(self, message: str, kind: str = "unavailable", status: int | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.status = status


class JobFailedError(GradcostError):
    """A job failed or was cancelled."""

    def __init__(self, message: str, kind: str = "crash", traceback: str | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.traceback = traceback
