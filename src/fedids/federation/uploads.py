"""The checks on an upload's attachments, which the coordinator and the keepers both make."""

from fedids.core.records import require
from fedids.federation.messages import Message
from fedids.ledger.chain import Chain
from fedids.ledger.entries import Upload
from fedids.secagg import ring

# A hybrid encapsulation and a tag take 1,136 bytes, and sixteen keepers' seeds 480 more.
_LONGEST_SEAL = 2048


def check_shape(chain: Chain, message: Message) -> None:
    site, attachments = message.signed.sender, message.attachments
    wanted = chain.run.layout.length(site) * ring.WORD_BYTES
    require(
        len(attachments) == 1 + len(chain.charter.seed_holders)
        and len(attachments[0]) == wanted
        and all(len(sealed) <= _LONGEST_SEAL for sealed in attachments[1:])
        and len(message.signed.body) <= 2 * len(message.signed.read(Upload).to_bytes()),
        f"{site}'s update has the wrong size or shape",
    )


def vector_of(message: Message) -> ring.Words:
    return ring.unpack(message.attachments[0])
