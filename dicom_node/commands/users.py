"""`scopenode users` manages the console's accounts and API tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import get_args

import click
from sqlalchemy.orm import Session

from dicom_node.commands.ledger_access import opened, user
from dicom_node.commands.options import config_option, data_dir_option
from dicom_node.commands.output import print_table
from dicom_node.console.address import login_link, saved_url
from dicom_node.ledger import accounts
from dicom_node.ledger.tables import Account
from dicom_node.ledger.tables.accounts import Role
from dicom_node.settings import Settings

ROLES = click.Choice(get_args(Role))
origin_option = click.option(
    "--origin",
    "origins",
    multiple=True,
    help="Show only studies from this AE title or account. Repeat it for more.",
)


@click.group()
def users() -> None:
    """Manage the console's logins, and tokens for its API.

    \b
    viewer         sees studies, models and the node's health
    reviewer       also labels images and enters clinical data
    clinician      also signs reports
    administrator  may do all but sign: acts on studies, erases patients, manages models and accounts
    sender         a program that only sends images and clinical data, and reads nothing
    """


@users.command()
@click.argument("name")
@click.option("--role", required=True, type=ROLES)
@click.option("--full-name", default="", help="The name under which a clinician signs reports.")
@origin_option
@config_option
@data_dir_option
def add(
    name: str,
    role: Role,
    full_name: str,
    origins: tuple[str, ...],
    config: Path | None,
    data_dir: Path | None,
) -> None:
    """Add a person, and print a link with which they log in once and choose a password."""
    with _transaction(config, data_dir) as (session, settings, actor):
        account = accounts.add(session, name, role, actor, full_name, origins)
        invitation = _invitation(session, settings, account, actor)
    click.echo(invitation)


@users.command()
@click.argument("name")
@click.option("--role", default="sender", type=ROLES, show_default=True)
@click.option("--days", default=accounts.TOKEN_DAYS, type=click.IntRange(1, 3650), show_default=True)
@origin_option
@config_option
@data_dir_option
def token(
    name: str, role: Role, days: int, origins: tuple[str, ...], config: Path | None, data_dir: Path | None
) -> None:
    """Print an API token for the program NAME. Its earlier token stops working."""
    with _transaction(config, data_dir) as (session, _, actor):
        secret = accounts.new_token(session, name, role, timedelta(days=days), actor, origins)
    click.echo(f"The token of {name} ({role}), for {days} days. It is shown only now:", err=True)
    click.echo(secret)


@users.command("list")
@config_option
@data_dir_option
def list_accounts(config: Path | None, data_dir: Path | None) -> None:
    """Show each account, its role, how it can log in, and any origins to which it is limited."""
    with _transaction(config, data_dir) as (session, _, __):
        rows = [
            (each.name, each.role, each.access, each.full_name, ", ".join(each.origins))
            for each in accounts.everyone(session)
        ]
    if rows:
        print_table(["NAME", "ROLE", "LOGS IN BY", "FULL NAME", "LIMITED TO"], rows)
    else:
        click.echo("No accounts yet. Add one with `scopenode users add`.")


@users.command()
@click.argument("name")
@click.argument("role", type=ROLES)
@config_option
@data_dir_option
def role(name: str, role: Role, config: Path | None, data_dir: Path | None) -> None:
    """Give an account another role."""
    with _transaction(config, data_dir) as (session, _, actor):
        accounts.set_role(session, accounts.named(session, name), role, actor)
    click.echo(f"{name} now has the role {role}.")


@users.command("origins")
@click.argument("name")
@click.argument("origins", nargs=-1)
@click.option("--all", "sees_all", is_flag=True, help="Lift the limit.")
@config_option
@data_dir_option
def set_origins(
    name: str, origins: tuple[str, ...], sees_all: bool, config: Path | None, data_dir: Path | None
) -> None:
    """Limit an account to the studies from some AE titles and sending accounts."""
    if bool(origins) == sees_all:
        raise click.UsageError("Name the origins, or give --all.")
    with _transaction(config, data_dir) as (session, _, actor):
        account = accounts.named(session, name)
        accounts.set_origins(session, account, origins, actor)
        sentence = accounts.describe_limit(account)
    click.echo(sentence)


@users.command("full-name")
@click.argument("name")
@click.argument("full_name")
@config_option
@data_dir_option
def set_full_name(name: str, full_name: str, config: Path | None, data_dir: Path | None) -> None:
    """Set the name under which a clinician signs reports."""
    with _transaction(config, data_dir) as (session, _, actor):
        accounts.set_full_name(session, accounts.named(session, name), full_name, actor)
    click.echo(f"The full name of {name} is saved.")


@users.command()
@click.argument("name")
@config_option
@data_dir_option
def reset(name: str, config: Path | None, data_dir: Path | None) -> None:
    """End a person's password and sessions, and print a new link. A program gets a new token."""
    with _transaction(config, data_dir) as (session, settings, actor):
        account = accounts.named(session, name)
        if account.is_program:
            token = accounts.reset_program(session, account, actor)
            message = (
                f"The new token of {name}, for {accounts.TOKEN_DAYS} days. It is shown only now:\n{token}"
            )
        else:
            accounts.reset(session, account, actor)
            message = _invitation(session, settings, account, actor)
    click.echo(message)


@users.command()
@click.argument("name")
@config_option
@data_dir_option
def remove(name: str, config: Path | None, data_dir: Path | None) -> None:
    """Remove an account, with its sessions and token. Its reviews and audit rows stay."""
    with _transaction(config, data_dir) as (session, _, actor):
        accounts.remove(session, accounts.named(session, name), actor)
    click.echo(f"{name} is removed.")


@contextmanager
def _transaction(config: Path | None, data_dir: Path | None) -> Iterator[tuple[Session, Settings, str]]:
    """Open a writing transaction, and yield it with the settings and the name of the user."""
    settings = Settings.load(config, data_dir=data_dir)
    with opened(settings, write=True) as session:
        yield session, settings, user()


def _invitation(session: Session, settings: Settings, account: Account, actor: str) -> str:
    link = login_link(saved_url(settings), accounts.invite(session, account, actor))
    return (
        f"With this link, {account.name} logs in and chooses a password. It works once, within a day:\n{link}"
    )
