"""Make text from users' code safe to store.

Postgres refuses NUL, and both databases and JSON encoders refuse lone surrogates.
"""

import re

UNSTORABLE = re.compile("[\x00\ud800-\udfff]")


def printable(text: str) -> str:
    return UNSTORABLE.sub("\ufffd", text)
