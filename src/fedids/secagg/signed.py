"""A signed statement, which is bound to its federation, round, sender and recipient.

The ledger keeps some whole.
"""

from typing import TYPE_CHECKING, Annotated, Self, TypeVar

from pydantic import Field

from fedids.core.records import Digest, Name, Record, require

if TYPE_CHECKING:  # A detector reads stored statements, and needs no cryptography for that.
    from fedids.secagg.identity import Identity, PublicKeys

Body = TypeVar("Body", bound=Record)


class Signed(Record):
    federation: Digest
    sender: Name
    recipient: Name
    round: Annotated[int, Field(ge=0)]
    kind: Name  # This is the name of the body's class.
    body: str
    signature: bytes

    @classmethod
    def make(cls, sender: "Identity", federation: str, recipient: str, round: int, body: Record) -> Self:
        unsigned = cls(
            federation=federation,
            sender=sender.name,
            recipient=recipient,
            round=round,
            kind=type(body).__name__,
            body=body.model_dump_json(),
            signature=b"",
        )
        return unsigned.model_copy(update={"signature": sender.sign(unsigned._text())})

    def verify(self, sender: "PublicKeys", federation: str) -> None:
        require(self.federation == federation, f"{self.sender} spoke for another federation")
        require(self.sender == sender.name, f"the message is from {self.sender}, not {sender.name}")
        sender.verify(self.signature, self._text())

    def read(self, kind: type[Body]) -> Body:
        """Return the body, without checking the signature."""
        require(self.kind == kind.__name__, f"{self.sender} sent {self.kind} in place of {kind.__name__}")
        return kind.from_bytes(self.body)

    def _text(self) -> bytes:
        # The space in the first line keeps this apart from a checkpoint, whose origin has none.
        fields = (self.federation, self.sender, self.recipient, self.round, self.kind, self.body)
        return "\n".join(map(str, ("fedids statement 1", *fields))).encode()
