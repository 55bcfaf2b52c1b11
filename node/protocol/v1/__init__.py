"""Protocol 1, frozen. Runs that were made with it are judged and audited by it for good.

Nothing here may change a result: a node that did would refuse its peers' records. New rules
belong to a new protocol. The same holds for the three parts of protocol 1 that need numpy, and so
cannot live in this pure package:

- the probe, in `node/proof/v1.py`;
- the choice of assigned sequences and decoys, in `node/data`;
- the codecs and the outer step, in `node/reduce`.

The tests in `tests/release_1` replay stored runs, and fail if any of these changes.
"""
