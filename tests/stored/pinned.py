"""What release 1 decided in the stored runs. These values were read from its own databases."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Pinned:
    """The facts about one stored run that no later release may see differently."""

    run: str
    parameters: int
    rounds: dict[int, list[tuple[str, int]]]
    """For each decided round, the reason and the credit of each miner, from UID 1 up."""
    state: str
    """The digest of the state after the last decided round."""
    undecided_manifest: str
    next_state: str
    """The state after the undecided update. It is the only update that its round averages, so
    no measured figure weighs it, and the state is the same on every CPU."""

    def verdicts(self):
        """Each miner's reasons and credit, by UID and then by round."""
        by_miner = zip(*self.rounds.values(), strict=True)
        return {
            uid: dict(zip(self.rounds, own, strict=True)) for uid, own in enumerate(by_miner, 1)
        }


GRACE, PROBATION, UNPROVEN = ("grace", 0), ("probation", 0), ("unproven", 0)
MALFORMED, BANNED, SILENT = ("malformed", 0), ("banned", 0), ("silent", 0)

PINNED = {
    # UID 3 trains on the wrong data, UID 4 sends broken updates and UID 5 is absent. Round 4 is
    # void, because the validator was down.
    "2bit": Pinned(
        run="0e4ead86f15e847d526e0dccab56e3aca4f36ab84e21f28c2275d09b21b7955f",
        parameters=26_784,
        rounds={
            1: [GRACE, GRACE, GRACE, MALFORMED, SILENT],
            2: [GRACE, GRACE, GRACE, MALFORMED, SILENT],
            3: [GRACE, GRACE, GRACE, MALFORMED, SILENT],
            5: [GRACE, GRACE, GRACE, BANNED, SILENT],
            6: [("accepted", 11520), ("accepted", 11520), PROBATION, BANNED, SILENT],
            7: [("accepted", 1920), ("accepted", 1680), PROBATION, BANNED, SILENT],
            8: [("accepted", 1920), ("accepted", 1954), PROBATION, BANNED, SILENT],
            9: [("accepted", 1920), ("accepted", 2126), UNPROVEN, BANNED, SILENT],
            10: [("accepted", 1920), ("accepted", 1920), UNPROVEN, BANNED, SILENT],
        },
        state="e05c5938cb0305bbcc436f3eb88ee158c2de7ffb6fee2e788c444de0d7545ae9",
        undecided_manifest="787ff791b8a2456272b28c01c6b2592fcd4ed5955bc36e75f7fe6dcce3ea17a7",
        next_state="816462c55afb56633d3791bd2c6c548009b3a9ad552db40ba07a3ead595fa02e",
    ),
    "thin": Pinned(
        run="0df3f33394d812bcc8627cb0a3a87156127254ef0e9df46f1dd9fc9f4ca09f03",
        parameters=26_784,
        rounds={
            1: [GRACE, GRACE],
            2: [GRACE, GRACE],
            3: [GRACE, GRACE],
            4: [GRACE, GRACE],
            5: [GRACE, GRACE],
            6: [GRACE, GRACE],
            7: [GRACE, GRACE],
            8: [GRACE, GRACE],
            9: [GRACE, GRACE],
            10: [("accepted", 19200), GRACE],
        },
        state="2854a1b1b59115417170fae9910b264396866fbfa331024bccd14767831ad286",
        undecided_manifest="468c1572a5e20e58d533f85194e8eb83f5a96236d910bd918151c4454fe30121",
        next_state="1a6e0034915ec70fb82b6a9595916ff21d407c4c22ceba5d2a4521c902f284f6",
    ),
    "lora": Pinned(
        run="7b567011dc3d96ff11e01d49c6e6db586dd0d76c02b02f9bb3ba60b428168738",
        parameters=4_864,
        rounds={
            1: [("accepted", 1920)],
            2: [("accepted", 1920)],
            3: [("accepted", 1920)],
            4: [("accepted", 1920)],
            5: [("accepted", 1920)],
            6: [("accepted", 1920)],
            7: [("accepted", 1920)],
            8: [("accepted", 1920)],
            9: [("accepted", 1920)],
            10: [("accepted", 1920)],
        },
        state="67399b5d83e1e883d8c9f760238cdb357e2442b35e58a09db3fa55fb2655802c",
        undecided_manifest="51212203a359e9ce46f98e21891f01e881779f4e3bf8907258ace7f719adafbc",
        next_state="876ccff7cc18ae49b33e47f71eed3fc9bb12faa767f1ce89ca820e754ceb926d",
    ),
}
