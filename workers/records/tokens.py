"""API tokens. A token has 256 random bits, so a plain digest hides it as well as a slow password hash would."""

import hashlib
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import func, select, update

from workers.errors import InvalidRequest, Unauthorized
from workers.records.database import Database, changed
from workers.records.tables import Token, now

DEFAULT_TENANT = "default"


@dataclass(frozen=True)
class Caller:
    tenant: str
    is_operator: bool
    token_name: str | None = None


class Tokens:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._are_required = False

    def create(self, tenant: str, name: str = "", *, is_operator: bool = False) -> tuple[Token, str]:
        """Creates a token. Returns its row, and its secret, which is stored nowhere."""
        if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", tenant):
            raise InvalidRequest(f"{tenant!r} is no name for a tenant. Use up to 64 of a-z, 0-9, '_' and '-'.")
        if not name.isprintable():
            raise InvalidRequest(f"The token's name {name!r} has characters that cannot be printed.")
        secret = f"kiln_{secrets.token_hex(32)}"
        token = Token(id=secrets.token_hex(6), sha256=_digest(secret), tenant=tenant, name=name)
        token.is_operator = is_operator
        with self.database.transaction() as session:
            session.add(token)
        return token, secret

    def all(self) -> Sequence[Token]:
        with self.database.transaction() as session:
            return session.scalars(select(Token).order_by(Token.created_at)).all()

    def revoke(self, id: str) -> None:
        """Marks the token as revoked. Its row stays, so that revoking the last token does not open the service."""
        change = update(Token).where(Token.id == id).values(revoked_at=func.coalesce(Token.revoked_at, now()))
        with self.database.transaction() as session:
            if not id.isprintable() or not changed(session, change):
                raise InvalidRequest("No token has that id. `kiln token list` shows the ids.")

    def are_required(self) -> bool:
        """Whether any token was ever created.

        Once true, this stays true in this process, which may be listening on the network, even if an older database is
        restored.
        """
        if not self._are_required:
            with self.database.transaction() as session:
                self._are_required |= session.scalar(select(Token.id).limit(1)) is not None
        return self._are_required

    def identify(self, secret: str | None) -> Caller:
        """Returns the caller that has this secret.

        Until the first token is created, every caller is the default tenant.
        """
        if secret is not None:
            with self.database.transaction() as session:
                token = session.scalar(select(Token).where(Token.sha256 == _digest(secret), Token.revoked_at.is_(None)))
            if token is not None:
                return Caller(token.tenant, token.is_operator, token.name)
        if not self.are_required():
            return Caller(DEFAULT_TENANT, is_operator=True)
        if secret is None:
            raise Unauthorized("Send a token as `Authorization: Bearer TOKEN`. For `kiln`, set KILN_TOKEN.")
        raise Unauthorized("The token is unknown or revoked. The operator makes one with `kiln token create`.")


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
