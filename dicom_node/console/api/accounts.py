"""These calls manage the accounts of people and programs."""

from datetime import timedelta

from fastapi import APIRouter
from pydantic import Field
from sqlalchemy.orm import Session

from dicom_node.console.address import login_link
from dicom_node.console.api import Answer, Body, Done, Line
from dicom_node.console.auth.access import Administrator, Visitor
from dicom_node.errors import UserError
from dicom_node.ledger import accounts
from dicom_node.ledger.tables import Account
from dicom_node.ledger.tables.accounts import Role

router = APIRouter(prefix="/accounts", tags=["Accounts"])


class AccountRow(Answer):
    name: str
    role: Role
    access: str
    """This says in words how the account can log in."""


class RoleChange(Body):
    role: Role


class NewAccount(RoleChange):
    name: Line


class NewToken(NewAccount):
    days: int = Field(accounts.TOKEN_DAYS, ge=1, le=3650)


class IssuedSecret(Done):
    secret: str
    """The link or token is shown only this once."""


@router.get("")
def list_accounts(visitor: Administrator) -> list[AccountRow]:
    """List all accounts by name."""
    with visitor.ledger.read() as session:
        return [AccountRow.model_validate(account) for account in accounts.everyone(session)]


@router.post("")
def add_a_person(new: NewAccount, visitor: Administrator) -> IssuedSecret:
    """Add a person, and return a link with which they log in once and choose a password."""
    with visitor.ledger.write() as session:
        return _invite(session, accounts.add(session, new.name, new.role, visitor.actor), visitor)


@router.post("/tokens")
def issue_a_token(new: NewToken, visitor: Administrator) -> IssuedSecret:
    """Issue a program's token, in place of any earlier one of that name."""
    with visitor.ledger.write() as session:
        token = accounts.new_token(session, new.name, new.role, timedelta(days=new.days), visitor.actor)
    return IssuedSecret(
        message=f"The token of {new.name}, for {new.days} days. It is shown only now.", secret=token
    )


@router.post("/{name}/role")
def change_a_role(name: str, change: RoleChange, visitor: Administrator) -> Done:
    """Give an account another role, which holds from its next request."""
    with visitor.ledger.write() as session:
        accounts.set_role(session, _other_account(session, name, visitor), change.role, visitor.actor)
    return Done(message=f"{name} now has the role {change.role}.")


@router.post("/{name}/reset")
def reset_an_account(name: str, visitor: Administrator) -> IssuedSecret:
    """Ends its password, sessions and token, and gives a new link. For administrators."""
    with visitor.ledger.write() as session:
        account = _other_account(session, name, visitor)
        accounts.reset(session, account, visitor.actor)
        return _invite(session, account, visitor)


@router.post("/{name}/remove")
def remove_an_account(name: str, visitor: Administrator) -> Done:
    """Remove an account. Its reviews and audit rows stay."""
    with visitor.ledger.write() as session:
        accounts.remove(session, _other_account(session, name, visitor), visitor.actor)
    return Done(message=f"{name} is removed.")


def _other_account(session: Session, name: str, visitor: Visitor) -> Account:
    """Return an account that is not the visitor's own."""
    account = accounts.named(session, name)
    if account.name == visitor.account.name:
        raise UserError("This could lock you out. Ask another administrator.")
    return account


def _invite(session: Session, account: Account, visitor: Visitor) -> IssuedSecret:
    base = visitor.settings.console_url or str(visitor.request.base_url)
    return IssuedSecret(
        message=f"Give this link to {account.name}. It works once, within a day, and is shown only now.",
        secret=login_link(base, accounts.invite(session, account, visitor.actor)),
    )
