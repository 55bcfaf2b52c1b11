"""Which amendments and sizings hold, as the validators tell a node that has missed some rounds.

Those can move the tallies and replace the validators, so such a node cannot count votes by the
rules that it knows. It first reads the records that the validators name on chain. What it
concludes here is only where to look: it still believes no record until a tally decides it.
"""

from collections.abc import Callable, Mapping

from node.protocol.commitment import NIL, Pointer
from node.protocol.run import Run
from node.protocol.sizing import Course
from node.protocol.subnet import Neuron, Subnet
from node.protocol.tally import eligible, vote_of

Carried = Mapping[Pointer, Course]
"""The course in each of the named records that could be read."""


def named_by(neuron: Neuron) -> list[Pointer]:
    """The records that a validator calls decided or votes for."""
    commitment = neuron.commitment
    pointers = (commitment.decided, commitment.vote) if commitment and neuron.permit else ()
    return [pointer for pointer in pointers if pointer and pointer.digest != NIL]


def vouched_run(run: Run, subnet: Subnet, carried: Carried) -> Run | None:
    """The run with the longest course that its validators stand behind.

    None if too few of them were heard to rule out that there are more.
    """

    def backed(longer: Run, by: Run) -> bool:
        def names_it(neuron: Neuron) -> bool:
            courses = (carried.get(pointer, Course()) for pointer in named_by(neuron))
            return any(each.begins_with(longer.course) for each in courses)

        return _majority(_voters(by, subnet), names_it)

    # The old validators can hand over to new ones, and the new ones can speak for themselves.
    longest_first = sorted(dict.fromkeys(carried.values()), key=lambda each: -each.length)
    while True:
        further = (
            run.on(each)
            for each in longest_first
            if each != run.course and each.begins_with(run.course)
        )
        if not (found := next((f for f in further if backed(f, f) or backed(f, run)), None)):
            break
        run = found

    def knows_no_more(neuron: Neuron) -> bool:
        decided = neuron.commitment.decided if neuron.commitment else None
        return not decided or (decided in carried and run.course.begins_with(carried[decided]))

    voters = _voters(run, subnet)
    return run if not voters or _majority(voters, knows_no_more) else None


def _voters(run: Run, subnet: Subnet) -> list[Neuron]:
    """The validators that wrote last. Blocks tell this, as the rounds' numbers are in doubt."""
    spec = run.spec_in(run.round_at(subnet.block).number)
    voters = [neuron for neuron in subnet.neurons if eligible(spec, neuron) and vote_of(neuron)]
    lately = max(1, spec.validators.active_rounds - 1) * spec.schedule.round_blocks
    newest = max((neuron.commitment_block for neuron in voters), default=0)
    return [neuron for neuron in voters if neuron.commitment_block >= newest - lately]


def _majority(voters: list[Neuron], agrees: Callable[[Neuron], bool]) -> bool:
    return 2 * sum(n.stake for n in voters if agrees(n)) > sum(n.stake for n in voters)
