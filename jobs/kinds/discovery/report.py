"""A discovery job's sections: the map and the table of its topics."""

from collections.abc import Iterator

import numpy as np
from sklearn.manifold import TSNE

from sentmill.jobs.corpus.arrays import read_arrays
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.kinds.discovery.payloads import read_catalog
from sentmill.jobs.kinds.discovery.spec import DiscoverySpec
from sentmill.jobs.kinds.discovery.workflow import open_cluster_file
from sentmill.jobs.report.blocks import Section, Table
from sentmill.jobs.report.point_map import build_point_map
from sentmill.jobs.report.scoring import build_scoring_sections
from sentmill.storage.errors import DamagedFileError
from sentmill.storage.ledger.schema import Job
from sentmill.storage.workspace import Workspace

_MIN_MAP_POINTS = 4


def build_discovery_sections(workspace: Workspace, job: Job, spec_class: type[DiscoverySpec]) -> Iterator[Section]:
    if topics := job.metrics.get("topics"):
        try:
            yield from _build_map_sections(workspace, job)
        except DamagedFileError:
            yield Section("Map", None, "The stored clusters are missing or damaged.")
        total = sum(topic["rows"] for topic in topics)
        rows = [
            (
                topic["name"],
                topic["rows"],
                f"{topic['rows'] / total:.1%}",
                ", ".join(topic["keywords"]),
                "\n".join(f"• {example}" for example in topic["examples"]),
            )
            for topic in topics
        ]
        yield Section("Topics", Table(("Topic", "Rows", "Fraction", "Keywords", "Most central texts"), rows))
    yield from build_scoring_sections(workspace, job, spec_class)


def _build_map_sections(workspace: Workspace, job: Job) -> Iterator[Section]:
    with open_cluster_file(workspace, job) as path:
        catalog, arrays = read_catalog(path), read_arrays(path)
        labels, features = np.array(arrays["map_labels"]), np.array(arrays["map_features"])
    if len(features) >= _MIN_MAP_POINTS:
        names = [topic.name for topic in catalog.topics]
        note = f"{len(features):,} different texts, with similar ones close together. Point at one to read it."
        yield Section("Map", build_point_map(_project_features(features), labels, names, catalog.map_texts), note)


def _project_features(features: Floats) -> Floats:
    # Smoothing collapses a tight cluster to one point, and the noise spreads it again.
    noisy = features + np.random.default_rng(0).normal(0, 0.02, features.shape)
    perplexity = min(30, (len(features) - 1) / 3)
    return TSNE(perplexity=perplexity, max_iter=500, random_state=0).fit_transform(noisy)
