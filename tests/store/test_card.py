"""The model card, as a Markdown parser reads it."""

from markdown_it import MarkdownIt

from node.chain.keys import verify
from node.protocol.adoption import adopt, next_amendment
from node.protocol.head import Head
from node.protocol.record import Outcome, Record
from node.protocol.wire import Signed, seal
from node.store.card import model_card
from tests.support import ZEROS, key, make_run

HOSTILE = "```\n\n# Big <img src=x> [link](http://x.example) \u2028**bold**"


def test_the_card_tells_where_the_run_stands_and_an_owners_text_stays_text():
    training = {"learning_rate": 0.004, "warmup_steps": 0, "decay_rounds": 10}
    run = make_run(owner=key("o").hotkey, name="a _b_ __c__", training=training)
    changes = {"rounds": 150, "training.learning_rate": 0.002, "data.column": HOSTILE}
    amended = adopt(run, 1, [seal(next_amendment(run, changes, 0), key("o")).raw.decode()], verify)
    record = Record.model_construct(
        run=run.id,
        round=55,
        learned=50,
        parent_round=54,
        outcome=Outcome.APPLIED,
        loss=2_000_000,
        source_losses={"_chats_": 1_500_000},
        tokens=1_234_567,
        amendments=amended.amendments,
    )
    card = model_card(Head(run, Signed(record, ZEROS, b"", key("v").hotkey)), None)
    page = MarkdownIt().render(card.split("---\n", 2)[2])

    blocks = 100 * run.spec.schedule.round_blocks
    for fact in (
        "<h1>a _b_ __c__</h1>",
        "after round 55 of 155",
        f"{run.id[:12]}.55.0",
        "Rounds that changed the weights: 50 of 150",
        "Tokens so far: 1,234,567",
        "Learning rate: 0.002",
        f"Time left: 100 rounds, or {blocks:,} blocks",
        "<li>_chats_: 1.5000</li>",
        "Number 1, from round 3",
        "rounds: 100 -&gt; 150",
        "# Big &lt;img src=x&gt; [link](http://x.example)",
    ):
        assert fact in page
    assert page.count("<h1") == 1 and not any(
        f"<{tag}" in page for tag in ("img", "a ", "em", "st")
    )
