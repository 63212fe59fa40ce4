"""`kiln token`. It works on the service's database, so it runs where the service's settings are."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from app.cli.output import AsJson, note, print_json, print_table, reporting_errors
from app.cli.service import Data
from app.cli.systems import require_linux

if TYPE_CHECKING:
    from workers.records import Token, Tokens

token = typer.Typer(name="token", help="Create, list and revoke the service's tokens.", no_args_is_help=True)


@token.command()
def create(
    tenant: Annotated[str, typer.Option(metavar="NAME", help="Whose jobs and files the token reaches.")] = "default",
    name: Annotated[str, typer.Option(metavar="TEXT", help="A note of what the token is for.")] = "",
    operator: Annotated[bool, typer.Option("--operator", help="Let it read every tenant's metrics.")] = False,
    first: Annotated[bool, typer.Option("--first", help="Do nothing if the service has had a token.")] = False,
    data: Data = None,
    as_json: AsJson = False,
) -> None:
    """Print a new token. From the first one on, the service answers no one without a token."""
    with reporting_errors(as_json):
        tokens = _open(data)
        if first and tokens.are_required():
            note("The service has had its first token.")
            return
        made, secret = tokens.create(tenant, name, is_operator=operator)
    if as_json:
        print_json({"token": secret, **_fields(made)})
    else:
        print(secret)
        note(f"That is token {made.id} of the tenant {tenant}. It is not stored, and cannot be shown again.")


@token.command("list")
def list_tokens(data: Data = None, as_json: AsJson = False) -> None:
    """List the tokens, without their secrets."""
    with reporting_errors(as_json):
        tokens = _open(data).all()
    if as_json:
        print_json({"tokens": [_fields(each) for each in tokens]})
        return
    rows = [(it.id, it.tenant, f"{it.created_at.astimezone():%Y-%m-%d %H:%M:%S}", _state(it), it.name) for it in tokens]
    print_table([("ID", "TENANT", "CREATED", "STATE", "NAME"), *rows])


@token.command()
def revoke(id: Annotated[str, typer.Argument(metavar="ID", help="As `list` shows it.")], data: Data = None) -> None:
    """Refuse a token from the next request on. Its tenant's jobs stay."""
    with reporting_errors():
        _open(data).revoke(id)


def _open(data: Path | None) -> "Tokens":
    require_linux("Managing tokens", "Run this where the service runs.")
    from workers.records import Tokens
    from workers.service import open_database
    from workers.settings import load_settings

    return Tokens(open_database(load_settings(data)))


def _state(token: "Token") -> str:
    return "revoked" if token.revoked_at else "operator" if token.is_operator else "active"


def _fields(token: "Token") -> dict[str, Any]:
    times = {"created_at": token.created_at, "revoked_at": token.revoked_at}
    described = {"id": token.id, "tenant": token.tenant, "name": token.name, "operator": token.is_operator}
    return described | {key: time and time.isoformat() for key, time in times.items()}
