"""How an upload is refused."""

from gradcost.errors import GradcostError
from gradcost.spec.names import Place, dotted


class ProfileError(GradcostError):
    kind = "invalid_profile"


class ProfileTooLargeError(ProfileError):
    kind = "too_large"


def fault_at(place: Place, text: str) -> ProfileError:
    return ProfileError(
        f"{dotted(place) if place else 'The profile'}: {text} "
        "Upload the file as `gradcost run --json` or `profile.save` wrote it."
    )
