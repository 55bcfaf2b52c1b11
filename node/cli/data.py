"""`muster data`, which shows what a run spec would train on."""

from pathlib import Path
from tempfile import TemporaryDirectory

from node.cli.common import (
    Commands,
    Options,
    add,
    add_json,
    at_least,
    data_hub_of,
    hub_of,
    network,
    path,
    print_json,
)


def add_commands(commands: Commands) -> None:
    parser = add(commands, "data", data, "show what a run spec would train on")
    option = parser.add_argument
    option("spec", type=path, metavar="FILE", help="the run spec, in TOML")
    option("--samples", type=at_least(0, int), default=2, metavar="N", help="of each source (2)")
    option("--miners", type=at_least(1, int), metavar="N", help="to count epochs (1)")
    option("--network", type=network, help="a devnet, which is its own Hub")
    option("--hub", metavar="URL", help="(default: huggingface.co, or the devnet)")
    option("--data-hub", metavar="URL", help="where data.repo is (default: the same)")
    add_json(parser)


def data(options: Options) -> None:
    from node.config.files import load_recipe
    from node.data import report
    from node.data.tokens import Tokenizer
    from node.protocol.spec import BYTES
    from node.runs import defaults, starting_model
    from node.runs.owner_data import read_data, save_tokenizer

    recipe, hub, tokenizer = load_recipe(options.spec), hub_of(options), Tokenizer(None)
    # Building the model takes a while, so that is done only if it has a say in a length.
    is_open = any(key in defaults.LENGTHS for _, key in defaults.open_keys(recipe))
    parameters = 0
    if recipe.model.tokenizer_name != BYTES or is_open:
        with TemporaryDirectory() as scratch:
            model = starting_model.fetch(recipe.model, hub, Path(scratch), weights=False).spec
            tokenizer = save_tokenizer(model, Path(scratch) / "saved")[1]
            if is_open:
                from node.runs import surveying

                parameters = (facts := surveying.model_facts(model)).parameters
                recipe = surveying.with_sequences(recipe, facts, tokenizer)
    recipe = defaults.with_held_out(recipe)
    pinned = read_data(recipe, tokenizer, data_hub_of(options, hub))
    expected = defaults.expected_by(recipe, options.miners)
    recipe = defaults.with_lengths(recipe, parameters, pinned.sequences, expected)
    found = report.report(pinned, recipe, options.miners or 1)
    report.add_samples(found, pinned, tokenizer, options.samples)
    print_json(found) if options.json else print("\n".join(report.lines(found)))
