"""The training network: word embeddings, one or two encoders, and decoders that are discarded after training."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch.nn import functional

from sentmill.jobs.inference.tokenization.lexicon import END, SPECIAL_WORDS, write_lexicon
from sentmill.jobs.inference.torch.recurrent import Gru, Packing, ThoughtEncoder, gather_rows
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.kinds.skipthought.corpus import IntArray, compute_noise_distribution
from sentmill.jobs.kinds.skipthought.spec import SkipThoughtSpec
from sentmill.jobs.models.config import SKIP_THOUGHT

# The root mean square of the initial embedding components. Initial vectors are rescaled to it.
_EMBEDDING_SCALE = 0.3
# Words above this frequency are down-weighted, as in word2vec's subsampling, to favor content words.
_SUBSAMPLING_THRESHOLD = 1e-3
# Initially a state keeps about a tenth of its predecessor, so pooling sees single words and not their running mean.
_UPDATE_GATE_BIAS = -2


@dataclass(frozen=True)
class Sentences:
    # The concatenated token IDs of all sentences.
    words: IntArray
    packing: Packing

    def build_teacher_forcing_inputs(self) -> tuple[IntArray, IntArray]:
        """Return the decoder's inputs (each token's predecessor in its sentence) and its targets, in packed order."""
        indices = self.packing.get_indices()
        return np.where(self.packing.steps > 0, self.words[indices - 1], END), self.words[indices]


class _Decoders(torch.nn.Module):
    """One encoder's decoders: GRUs for the previous and the next sentence, and a linear reconstruction head."""

    def __init__(self, embedding_size: int, thought_size: int, spec: SkipThoughtSpec) -> None:
        super().__init__()
        self.neighbors = torch.nn.ModuleList(Gru(embedding_size + thought_size, spec.decoder_width) for _ in range(2))
        self.to_words = torch.nn.Linear(spec.decoder_width, embedding_size)
        # The reconstruction head. The attribute name is a key in stored checkpoints.
        self.own = torch.nn.Linear(thought_size, embedding_size) if spec.reconstruction else None


class SkipThoughts(torch.nn.Module):
    def __init__(
        self, spec: SkipThoughtSpec, counts: IntArray, initial_vectors: Floats, has_vector: np.ndarray
    ) -> None:
        """Initialize the embeddings from `initial_vectors` where `has_vector` is true, and randomly elsewhere."""
        super().__init__()
        self._spec, config = spec, spec.build_config()
        embedding_size = initial_vectors.shape[1]
        # Tied to the output layer, which gives rare words far more gradient updates than the encoder alone would.
        self.embeddings = torch.nn.Parameter(_EMBEDDING_SCALE * torch.randn(len(counts), embedding_size))
        self._initialize_from(initial_vectors, has_vector)
        self.encoder = ThoughtEncoder(embedding_size, config["readers"], config["pooling"])
        # The last state has to keep the whole sentence.
        for reader in self.encoder.readers if spec.pooling != "last" else ():
            assert isinstance(reader, Gru)
            reader.bias_ih_l0.data.view(3, -1)[1] += _UPDATE_GATE_BIAS
        self.decoders = torch.nn.ModuleList(
            _Decoders(embedding_size, spec.width * len(config["pooling"]), spec) for _ in spec.build_reader_configs()
        )
        frequencies = np.maximum(counts, 1) / counts.sum()
        weights = np.minimum(1, np.sqrt(_SUBSAMPLING_THRESHOLD / frequencies))
        weights /= weights @ frequencies
        self.weights: torch.Tensor
        self.register_buffer("weights", torch.from_numpy(weights).float())
        # Initialize the biases to the log odds implied by word frequencies, so that training need not learn them.
        odds = torch.from_numpy(weights * frequencies / (spec.negatives * compute_noise_distribution(counts)))
        self.biases = torch.nn.Parameter(odds.log().float())

    def forward(self, previous: Sentences, center: Sentences, following: Sentences, noise: IntArray) -> torch.Tensor:
        """Return the loss, summed over all tokens of the triples."""
        decoder_pairs = [sentences.build_teacher_forcing_inputs() for sentences in (previous, following)]
        # A single lookup, because each lookup allocates a gradient as large as the embedding matrix.
        id_arrays = [center.words, noise, *(words for pair in decoder_pairs for words in pair)]
        center_vectors, noise_vectors, *vectors = gather_rows(self.embeddings, np.concatenate(id_arrays)).split(
            [*map(len, id_arrays)]
        )

        def compute_loss(
            predictions: torch.Tensor, words: IntArray, targets: torch.Tensor, sentence_indices: IntArray | None
        ) -> torch.Tensor:
            """Return the negative-sampling loss. The whole batch shares the noise words.

            `predictions` has a row per word or, if `sentence_indices` is given, a row per sentence.
            """
            noise_scores = functional.linear(predictions, noise_vectors, gather_rows(self.biases, noise))
            noise_loss = self._spec.negatives * functional.softplus(noise_scores).float().mean(1)
            if sentence_indices is not None:
                predictions = gather_rows(predictions, sentence_indices)
                noise_loss = gather_rows(noise_loss, sentence_indices)
            scores = (predictions * targets).sum(1) + gather_rows(self.biases, words)
            return ((functional.softplus(-scores) + noise_loss) * gather_rows(self.weights, words)).sum()

        encoder_outputs, losses = iter(self.encoder(center_vectors, center.packing)), []
        for decoders, gru_configs in zip(self.decoders, self._spec.build_reader_configs(), strict=True):
            assert isinstance(decoders, _Decoders)
            thoughts = torch.cat([next(encoder_outputs) for _ in gru_configs], 1)
            for index, (gru, sentences) in enumerate(zip(decoders.neighbors, (previous, following), strict=True)):
                assert isinstance(gru, Gru)
                states = gru.compute_states(vectors[2 * index], sentences.packing, thoughts)
                losses.append(
                    compute_loss(decoders.to_words(states), decoder_pairs[index][1], vectors[2 * index + 1], None)
                )
            if decoders.own:
                sentence_indices = np.repeat(np.arange(len(thoughts)), center.packing.lengths)
                losses.append(
                    self._spec.reconstruction
                    * compute_loss(decoders.own(thoughts), center.words, center_vectors, sentence_indices)
                )
        return torch.stack(losses).sum()

    def save(self, directory: Path, words: list[str]) -> None:
        """Write the encoder and the embeddings to `directory` as a model, without the decoders."""
        directory.mkdir()
        write_lexicon(directory, [(words, self.embeddings.detach().numpy())])
        save_file(
            {name: weight.clone() for name, weight in self.encoder.state_dict().items()},
            directory / "model.safetensors",
        )
        config = self._spec.build_config() | {"trained_words": len(words) - len(SPECIAL_WORDS)}
        (directory / "config.json").write_text(json.dumps(config, indent=2))
        (directory / "modules.json").write_text(json.dumps([{"path": "", "type": f"sentmill.{SKIP_THOUGHT}"}]))

    def _initialize_from(self, initial_vectors: Floats, has_vector: np.ndarray) -> None:
        vectors = torch.from_numpy(initial_vectors[has_vector])
        self.embeddings.data[has_vector] = vectors * _EMBEDDING_SCALE / vectors.square().mean().sqrt()
        if self._spec.vectors and not self._spec.tune_vectors:
            is_trainable = torch.from_numpy(~has_vector)[:, None]
            self.embeddings.register_hook(lambda gradient: gradient * is_trainable.to(gradient.device))
