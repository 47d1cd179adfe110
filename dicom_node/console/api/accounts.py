"""These calls manage the accounts of people and programs."""

from datetime import timedelta
from typing import Annotated

from fastapi import APIRouter
from pydantic import BeforeValidator, Field
from sqlalchemy.orm import Session

from dicom_node.console.address import login_link
from dicom_node.console.api import Answer, Body, Done, Etag, Line, etags
from dicom_node.console.auth.access import Administrator, Visitor
from dicom_node.errors import UserError
from dicom_node.ledger import accounts
from dicom_node.ledger.tables import Account
from dicom_node.ledger.tables.accounts import Role

router = APIRouter(prefix="/accounts", tags=["Accounts"])


def _split_at_commas(value: object) -> object:
    """Read a list from a form's field."""
    return [each for each in value.split(",") if each.strip()] if isinstance(value, str) else value


Origins = Annotated[list[Line], BeforeValidator(_split_at_commas)]


class AccountRow(Answer):
    name: str
    etag: str = ""
    """An action can name this, to be refused if the account has changed since."""
    full_name: str
    role: Role
    origins: list[str]
    """It sees only the studies from these AE titles and accounts, unless there are none."""
    issuer: str | None
    """This provider logs the person in, and decides their role, origins and full name."""
    is_program: bool
    access: str
    """This says in words how the account can log in."""


class RoleChange(Body):
    role: Role


class OriginsChange(Body):
    origins: Origins
    """Name AE titles and sending accounts. An empty list lifts the limit."""


class FullName(Body):
    full_name: str = Field("", max_length=accounts.MAX_FULL_NAME)
    """A clinician's reports are signed with this name."""


class NewAccount(RoleChange, FullName):
    name: Line
    origins: Origins = Field([])


class NewToken(RoleChange):
    name: Line
    days: int = Field(accounts.TOKEN_DAYS, ge=1, le=3650)
    origins: Origins = Field([])
    """Without any, the program keeps the limit that it has."""


class IssuedSecret(Done):
    secret: str
    """The link or token is shown only this once."""


@router.get("")
def list_accounts(visitor: Administrator) -> list[AccountRow]:
    """List all accounts by name."""
    with visitor.ledger.read() as session:
        return [
            AccountRow.model_validate(account).model_copy(update={"etag": etags.of_account(account)})
            for account in accounts.everyone(session)
        ]


@router.post("")
def add_a_person(new: NewAccount, visitor: Administrator) -> IssuedSecret:
    """Add a person, and return a link with which they log in once and choose a password."""
    with visitor.ledger.write() as session:
        account = accounts.add(session, new.name, new.role, visitor.actor, new.full_name, new.origins)
        return _invite(session, account, visitor)


@router.post("/tokens")
def issue_a_token(new: NewToken, visitor: Administrator, etag: Etag = None) -> IssuedSecret:
    """Issue a program's token, in place of any earlier one of that name. The etag `none` rules that out."""
    with visitor.ledger.write() as session:
        existing = session.get(Account, accounts.plain_name(new.name))
        etags.check(etag, etags.of_account(existing), f"The account {new.name}")
        token = accounts.new_token(
            session, new.name, new.role, timedelta(days=new.days), visitor.actor, new.origins
        )
    return _token_issued(new.name, new.days, token)


@router.post("/{name}/role")
def change_a_role(name: str, change: RoleChange, visitor: Administrator, etag: Etag = None) -> Done:
    """Give an account another role, which holds from its next request."""
    with visitor.ledger.write() as session:
        accounts.set_role(session, _other_account(session, name, visitor, etag), change.role, visitor.actor)
    return Done(message=f"{name} now has the role {change.role}.")


@router.post("/{name}/origins")
def limit_to_origins(name: str, change: OriginsChange, visitor: Administrator, etag: Etag = None) -> Done:
    """Limit an account to the studies of some origins, from its next request."""
    with visitor.ledger.write() as session:
        account = _other_account(session, name, visitor, etag)
        accounts.set_origins(session, account, change.origins, visitor.actor)
        return Done(message=accounts.describe_limit(account))


@router.post("/{name}/full-name")
def change_a_full_name(name: str, change: FullName, visitor: Administrator, etag: Etag = None) -> Done:
    """Set the name under which a clinician signs reports."""
    with visitor.ledger.write() as session:
        accounts.set_full_name(session, _account(session, name, etag), change.full_name, visitor.actor)
    return Done(message=f"The full name of {name} is saved.")


@router.post("/{name}/reset")
def reset_an_account(name: str, visitor: Administrator, etag: Etag = None) -> IssuedSecret:
    """End a person's password and sessions, and return a new link. A program gets a new token."""
    with visitor.ledger.write() as session:
        account = _other_account(session, name, visitor, etag)
        if account.is_program:
            token = accounts.reset_program(session, account, visitor.actor)
            return _token_issued(account.name, accounts.TOKEN_DAYS, token)
        accounts.reset(session, account, visitor.actor)
        return _invite(session, account, visitor)


@router.post("/{name}/remove")
def remove_an_account(name: str, visitor: Administrator, etag: Etag = None) -> Done:
    """Remove an account. Its reviews and audit rows stay."""
    with visitor.ledger.write() as session:
        accounts.remove(session, _other_account(session, name, visitor, etag), visitor.actor)
    return Done(message=f"{name} is removed.")


def _account(session: Session, name: str, etag: str | None) -> Account:
    found = accounts.named(session, name)
    etags.check(etag, etags.of_account(found), f"The account {name}")
    return found


def _token_issued(name: str, days: int, token: str) -> IssuedSecret:
    return IssuedSecret(message=f"The token of {name}, for {days} days. It is shown only now.", secret=token)


def _other_account(session: Session, name: str, visitor: Visitor, etag: str | None) -> Account:
    """Return an account that is not the visitor's own."""
    account = _account(session, name, etag)
    if account.name == visitor.account.name:
        raise UserError("This could lock you out. Ask another administrator.")
    return account


def _invite(session: Session, account: Account, visitor: Visitor) -> IssuedSecret:
    base = visitor.settings.console_url or str(visitor.request.base_url)
    return IssuedSecret(
        message=f"Give this link to {account.name}. It works once, within a day, and is shown only now.",
        secret=login_link(base, accounts.invite(session, account, visitor.actor)),
    )
