"""The running totals that every protocol keeps of a hotkey. Each adds its own evidence."""

from node.protocol.wire import Count, Model


class BaseStanding(Model):
    """A hotkey's pay and record of conduct."""

    registered: Count
    position: Count = 0
    """The newest block that it has claimed."""
    credit: Count = 0
    score: Count = 0
    """The average of its recent credit, in millionths of a token."""
    strikes: Count = 0
    banned_until: Count = 0
    """The last round of its ban."""
