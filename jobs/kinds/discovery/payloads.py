from pathlib import Path

import msgspec
import numpy as np

from sentmill.jobs.core.calls import ChildFunction
from sentmill.jobs.corpus.arrays import read_arrays
from sentmill.jobs.corpus.payloads import CorpusRequest, Stage, StageResult
from sentmill.jobs.kinds.discovery.spec import DiscoverySpec
from sentmill.storage.records import Record


class Topic(Record):
    name: str
    row_count: int
    keywords: list[str]
    # The most central texts, shortened.
    examples: list[str]
    # Texts whose mean vector separates this topic from the others.
    defining_texts: list[str]


class Catalog(Record):
    """Stored with the arrays of the `cluster` stage."""

    # The largest first. A label is an index into this list.
    topics: list[Topic]
    # The shortened text of each point of the map.
    map_texts: list[str]

    def encode_array(self) -> np.ndarray:
        return np.frombuffer(msgspec.json.encode(self), np.uint8)


def read_catalog(path: Path) -> Catalog:
    return msgspec.json.decode(read_arrays(path)["catalog"].tobytes(), type=Catalog)


DiscoveryRequest = CorpusRequest[DiscoverySpec]
CLUSTER = ChildFunction("sentmill.jobs.kinds.discovery.entrypoints:cluster_texts", DiscoveryRequest, StageResult)
LABEL = ChildFunction("sentmill.jobs.kinds.discovery.entrypoints:label_rows", DiscoveryRequest, StageResult)
CLUSTER_STAGE = Stage("cluster", CLUSTER)
LABEL_STAGE = Stage("label", LABEL, rows_per_step=500_000)
