"""Tokens, and the browser sessions that they open. Only digests are stored.

A secret is 256 random bits, so unlike a password it needs neither a salt nor a slow hash.
"""

import hashlib
import re
import secrets
from collections.abc import Collection
from datetime import UTC, datetime, timedelta
from typing import Literal, get_args

import sqlalchemy as sa

from gradcost.errors import ConflictError, NotFoundError, SettingError
from gradcost.profile import Value
from gradcost.service.store.database import Database
from gradcost.service.store.tables import sessions, tokens
from gradcost.spec.names import advice, brief

Scope = Literal["read", "submit", "code", "admin"]

SCOPES: tuple[Scope, ...] = get_args(Scope)
# How old an API's copy of the tokens may be.
CACHE_SECONDS = 0.5
SESSION_LENGTH = timedelta(days=30)

_IS_LIVE = tokens.c.revoked_at.is_(None)


class Token(Value):
    id: str
    name: str
    scopes: list[Scope]
    created_at: datetime
    revoked_at: datetime | None

    def allows(self, scope: Scope) -> bool:
        return scope in self.scopes or "admin" in self.scopes


def digest_of(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def create(database: Database, name: str, scopes: Collection[str]) -> tuple[Token, str]:
    """The token and its secret, which cannot be had again."""
    if not re.fullmatch(r"\w[\w.@-]{0,63}", name, re.ASCII):
        raise SettingError(
            f"The token's name is {brief(name)}. Use up to 64 letters, digits and the characters "
            ". @ _ -"
        )
    for scope in {*scopes} - {*SCOPES}:
        raise SettingError(f"There is no scope {brief(scope)}. {advice(scope, SCOPES)}")
    secret = f"gc_{secrets.token_hex(32)}"
    token = Token(
        id=secrets.token_hex(4),
        name=name,
        scopes=[scope for scope in SCOPES if scope in scopes],
        created_at=datetime.now(UTC),
        revoked_at=None,
    )
    with database.transaction() as connection:
        database.lock(connection, "tokens")
        connection.execute(tokens.insert().values(**dict(token), digest=digest_of(secret)))
        namesakes = sa.select(sa.func.count()).where(tokens.c.name == name, _IS_LIVE)
        if connection.execute(namesakes).scalar_one() > 1:
            raise ConflictError(
                f"There is already a token named {name}. Revoke it, or use another name."
            )
    return token, secret


def revoke(database: Database, name_or_id: str) -> list[Token]:
    """The row stays, so that a service which has had tokens never falls open."""
    is_named = (tokens.c.name == name_or_id) | (tokens.c.id == name_or_id)
    update = tokens.update().where(is_named, _IS_LIVE).values(revoked_at=datetime.now(UTC))
    if not (revoked := database.dicts(update.returning(tokens))):
        raise NotFoundError(
            f"No token with the name or id {brief(name_or_id)} is in use. `gradcost token list` "
            "shows the tokens."
        )
    return [Token(**row) for row in revoked]


def by_digest(database: Database) -> dict[str, Token]:
    """The revoked ones too."""
    rows = database.dicts(sa.select(tokens).order_by(tokens.c.created_at))
    return {row["digest"]: Token(**row) for row in rows}


def open_session(database: Database, token: Token) -> str:
    secret, now = secrets.token_hex(32), datetime.now(UTC)
    row = {"digest": digest_of(secret), "token_id": token.id, "ends_at": now + SESSION_LENGTH}
    with database.transaction() as connection:
        connection.execute(sessions.delete().where(sessions.c.ends_at < now))
        connection.execute(sessions.insert().values(row))
    return secret


def of_session(database: Database, secret: str) -> Token | None:
    is_open = (sessions.c.digest == digest_of(secret)) & (sessions.c.ends_at > datetime.now(UTC))
    found = database.dicts(sa.select(tokens).join(sessions).where(is_open, _IS_LIVE))
    return Token(**found[0]) if found else None


def close_session(database: Database, secret: str) -> None:
    database.write(sessions.delete().where(sessions.c.digest == digest_of(secret)))
