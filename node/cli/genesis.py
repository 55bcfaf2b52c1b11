"""`muster genesis`, which makes a run from a run spec and publishes it."""

import json
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from node.cli.common import (
    Commands,
    Options,
    add,
    address,
    at_least,
    chain_token_in_environment,
    data_hub_of,
    hub_of,
    network,
    path,
    progress,
    run_async,
)
from node.protocol.errors import ConfigError

if TYPE_CHECKING:
    from node.protocol.spec import Recipe
    from node.protocol.subnet import Subnet, SubnetSettings


def add_commands(commands: Commands) -> None:
    option = add(
        commands, "genesis", genesis, "make a run from a run spec, and publish it"
    ).add_argument
    option("spec", type=path, metavar="FILE", help="the run spec, in TOML")
    option("--repo", required=True, help="the Hub repo to publish to, as NAMESPACE/NAME")
    option(
        "--network",
        type=network,
        required=True,
        help="finney, test, a ws:// node or a devnet's address",
    )
    option("--hub", metavar="URL", help="(default: huggingface.co, or the devnet)")
    option("--data-hub", metavar="URL", help="where data.repo is (default: the same)")
    option(
        "--miners",
        type=at_least(1, int),
        metavar="N",
        help="expected, for the derived settings (default: schedule.miners, or 4)",
    )
    option("--json", action="store_true", help="print the result as one line of JSON")


def _fitted(
    recipe: "Recipe", subnet: "Subnet", settings: "SubnetSettings", say: Callable[[str], None]
) -> "Recipe":
    """The recipe for this subnet. Refuses one that cannot work there, and warns of the rest."""
    from node.protocol import subnet_fit

    fitted = subnet_fit.sized_for_immunity(recipe, settings)
    found = [*subnet_fit.to_run(fitted, settings), *subnet_fit.to_owners_miners(subnet, settings)]
    found += subnet_fit.to_validators(
        recipe, map(subnet.by_hotkey.__getitem__, recipe.validators.first)
    )
    subnet_fit.require_none_fatal(found)
    say(f"Subnet {recipe.netuid}: {subnet_fit.summary(settings)}")
    if fitted != recipe:
        span = fitted.scoring.average_rounds
        say(f"scoring.average_rounds is set to {span}, to fit a newcomer's immunity")
    for objection in found:
        progress(f"Warning: {objection.cause}. {objection.remedy}", 1000)
    return fitted


def _who_steers(recipe: "Recipe") -> str:
    if not recipe.owner:
        return "The run has no owner, so nobody can amend it."
    first = ", its first validator," * (recipe.owner == recipe.validators.first[0])
    return f"Only the run's owner{first} can amend it: {recipe.owner}. The key `owner` names it."


def _derived_lines(derived: dict[str, dict[str, Any]], miners: int) -> Iterator[str]:
    if derived:
        yield f"Derived for {miners} miner{'s' * (miners > 1)}, as the spec leaves them open:"
    for table, values in derived.items():
        shown = (
            f"{key} = {json.dumps(value)}" for key, value in values.items() if value is not None
        )
        yield f"  [{table}] {', '.join(shown)}"


def genesis(options: Options) -> None:
    from node.chain.connection import Connection
    from node.chain.subtensor import SubtensorChain
    from node.config.files import load_recipe
    from node.config.limits import check_start
    from node.config.schema import is_own_hub
    from node.devnet.access import Change
    from node.protocol.commitment import REPO_PATTERN
    from node.protocol.run import tag
    from node.protocol.units import MICRO
    from node.runs import blocking, defaults, privacy
    from node.runs.invite_client import change_access

    recipe = load_recipe(options.spec)
    if not re.fullmatch(REPO_PATTERN, options.repo):
        raise ConfigError(f"--repo must be NAMESPACE/NAME, not {options.repo}")
    for hotkeys in recipe.hotkey_lists.values():
        for hotkey in hotkeys:
            address(hotkey)
    hub, token = hub_of(options), chain_token_in_environment(options.network, options.hub)

    def say(line: str) -> None:
        if not options.json:
            progress(line, 1000)

    async def scheduled() -> tuple["Recipe", bool]:
        """Also whether the chain's blocks come by the clock."""
        async with Connection([options.network], token=token) as connection:
            head = await connection.head()
            chain = SubtensorChain(connection, recipe.netuid, "")
            subnet, settings = await chain.subnet(head), await chain.settings()
            is_timed = bool(await chain.block_seconds())
        for hotkey in recipe.validators.first:
            if not (hotkey in subnet.by_hotkey and subnet.by_hotkey[hotkey].permit):
                raise ConfigError(
                    f"validators.first: {hotkey} has no permit on subnet {recipe.netuid}"
                )
        fitted = _fitted(recipe, subnet, settings, say)
        if recipe.schedule.start_block is not None:
            check_start(recipe, head)
            return fitted, is_timed
        schedule = recipe.schedule.model_copy(
            update={"start_block": head + recipe.schedule.train_blocks}
        )
        return fitted.model_copy(update={"schedule": schedule}), is_timed

    recipe, is_timed = run_async(scheduled())
    expected = defaults.expected_by(recipe, options.miners, is_timed)
    data_hub = data_hub_of(options, hub)
    recipe = run_async(privacy.pinned(recipe, hub, data_hub))
    if recipe.is_private:
        run_async(hub.refuse_public(options.repo))
    devnet_is_open = None
    if is_own_hub(options.network, options.hub):
        devnet_is_open = run_async(change_access(options.network, token, Change())).is_open
    progress(privacy.readers(recipe, devnet_is_open), 1000)
    say(_who_steers(recipe))
    from node.data.report import summary_lines
    from node.runs.genesis import create, publish
    from node.runs.learning import obstacles_to_learning
    from node.runs.provable import obstacle_to_proof, untested_note

    with tempfile.TemporaryDirectory() as name:
        say("Reading the data, building the model and measuring its loss")
        created = create(recipe, options.repo, Path(name), data_hub, hub, expected)
        run, model = created.run, created.run.spec.model
        for line in summary_lines(created.data, run.spec):
            say(line)
        if recipe.scoring.test_work and not run.spec.scoring.test_work:
            progress(untested_note(obstacle_to_proof(run.spec, created.data.sources)), 1000)
        derived = defaults.values_of(run.spec, defaults.open_keys(recipe))
        for line in _derived_lines(derived, expected.miners):
            say(line)
        for problem in obstacles_to_learning(run.spec, run.spec.genesis.size):
            progress(f"Problem: {problem}", 1000)
        if model.revision != recipe.model.revision:
            say(f"Starting from the checkpoint {model.revision} of {model.pretrained}")
        if options.network.startswith("http"):
            change = Change(withdraw=recipe.blocked)
            if left_to_do := run_async(blocking.enforce(options.network, token, change)):
                progress(left_to_do)
        say(f"Pushing to {options.repo}")
        run_async(publish(created, Path(name), hub))
    first = tag(run.id, 0)
    made, start = run.spec.genesis, run.spec.schedule.start_block
    if options.json:
        facts: dict[str, Any] = {
            "parameters": made.parameters,
            "loss": made.loss / MICRO,
            "start_block": start,
        }
        facts["private"] = run.is_private
        facts["derived"] = derived
        facts["tests_work"] = run.spec.scoring.test_work
        print(
            json.dumps(
                {
                    "run": run.id,
                    "repo": options.repo,
                    "tag": first,
                    "owner": run.spec.owner,
                    **facts,
                }
            )
        )
    else:
        print(f"Published {first}: {made.parameters:,} parameters, loss {made.loss / MICRO:.4f}.")
        print(f"Round 1 opens at block {start}. Put this in each node's config:\n")
        print(f'[run]\nrepo = "{options.repo}"\nid = "{run.id}"')
