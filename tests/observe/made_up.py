"""Made-up runs for the page, whose verdicts come from the real rules."""

import random
from math import sin

from node.chain.keys import verify
from node.observe.chronicle import Chronicle
from node.protocol.adoption import adopt, next_amendment
from node.protocol.head import Head
from node.protocol.messages import Presence
from node.protocol.reasons import Reason
from node.protocol.wire import Signed, digest_of, seal
from tests.support import ZEROS, arrival, decide, key, make_run, probed

HOSTILE = '</script><img src=x onerror="document.title=1"><script>document.title=1</script>'
OWNER = key("owner")


def amended(run, changes, round_number):
    raw = seal(next_amendment(run, changes, 0), OWNER).raw.decode()
    return adopt(run, round_number, [raw], verify).amendments


def crowded(uids, rounds, length=100):
    """The heads of a run in which UID 0 is silent, 1 paused, 2 failing and 3 mining, and so on.

    From UID 4 on, each does something else now and then. Round 2 adopts an amendment.
    """
    head, draws = Head(make_run(owner=OWNER.hotkey)), random.Random(0)

    def finding(uid):
        match draws.randrange(4) if uid > 3 and draws.random() < 0.1 else uid % 4:
            case 0:
                return arrival(uid)
            case 1:
                return arrival(uid, presence=Presence.PAUSED)
            case 2:
                return arrival(uid, manifest=ZEROS, obstacle=Reason.UNDELIVERED)
        return probed(uid, steps=15 - uid % 3)

    for number in range(1, rounds + 1):
        fields = losses(number)
        if number == 2:
            changes = {"rounds": length + 100, "data.column": HOSTILE}
            fields["amendments"] = amended(head.run, changes, number)
        yield (head := decide(head, list(map(finding, range(uids))), **fields))


def losses(number):
    loss = round(1e6 * (1.5 + 3 / number**0.4 + 0.01 * sin(number)))
    return {"loss": loss, "source_losses": {"books": loss + 400_000, "__proto__": loss - 400_000}}


def repeated(heads, rounds):
    """A long run, quickly: these heads, and then their last two records in turn, unsigned."""
    yield from heads
    last = heads[-1]
    for number in range(len(heads) + 1, rounds + 1):
        place = {"round": number, "parent_round": last.round, "parent": last.digest}
        model = heads[-1 - number % 2].record.body
        body = model.model_copy(update=place | losses(number) | {"learned": number})
        yield (last := Head(last.run, Signed(body, digest_of(b"%d" % number), b"", "")))


def chronicle_of(heads):
    chronicle = Chronicle()
    for head in heads:
        chronicle.add(head)
    return chronicle
