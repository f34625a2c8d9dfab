"""Compare the published cosines of three edits to paraphrase-MiniLM-L6-v2 with those of the edited model."""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from common import SENTMILL, run_timed
from sentence_transformers import SentenceTransformer

SOURCE = "sentence-transformers/paraphrase-MiniLM-L6-v2"
TOLERANCE = 0.001
BILL = ("please send me the bill", "please transfer the statement")
STMT = ("the statement is incorrect", "the stmt is wrong")
FTP = ("unable to upload the data through ftp", "file transfer protocol upload is not working")
# The model, the texts, the metric, and its published value.
EXPECTED_COSINES = [
    ("original", ("statement", "bill"), "token_cosine", 0.1264),
    ("original", BILL, "cosine", 0.3917),
    ("edited", BILL, "cosine", 0.5900),
    ("first-edit", STMT, "cosine", 0.3759),
    ("edited", STMT, "cosine", 0.8124),
    ("original", FTP, "cosine", 0.6022),
    ("edited", FTP, "cosine", 0.7792),
    ("inverted-weights", FTP, "cosine", 0.7662),
]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    edits = (Path(__file__).parents[1] / "examples" / "edits.toml").read_text()
    variants = {
        "edited": edits,
        "first-edit": "[[edit]]" + edits.split("[[edit]]")[1],
        "inverted-weights": edits.replace("0.3", "0.7").replace("0.4", "0.6"),
    }
    with TemporaryDirectory() as scratch:
        home, edits_path, mismatch_count = Path(scratch, "home"), Path(scratch, "edits.toml"), 0
        run_timed(*SENTMILL, "models", "add", SOURCE, "--name", "original", home=home)
        for name, text in variants.items():
            edits_path.write_text(text)
            run_timed(*SENTMILL, "surgery", "original", "--edits", edits_path, "--name", name, "--json", home=home)
        for name in ("original", *variants):
            run_timed(*SENTMILL, "models", "export", name, Path(scratch, name), home=home)
        print("| Texts | Model | Published | `compare` | Exported |\n| --- | --- | ---: | ---: | ---: |")
        for name, texts, metric, published in EXPECTED_COSINES:
            candidate = run_timed(*SENTMILL, "compare", name, *texts, "--json", home=home).json_output[metric]
            reference_model = SentenceTransformer(str(Path(scratch, name)))
            matrix = reference_model[0].auto_model.get_input_embeddings().weight.detach()
            is_tokens = metric == "token_cosine"
            vectors = (
                matrix[reference_model.tokenizer.convert_tokens_to_ids(list(texts))]
                if is_tokens
                else reference_model.encode(texts)
            )
            exported = reference_model.similarity(*vectors).item()
            mismatch_count += max(abs(candidate - published), abs(exported - published)) > TOLERANCE
            print(f"| {' / '.join(texts)} | {name} | {published:.4f} | {candidate:.4f} | {exported:.4f} |", flush=True)
    sys.exit(f"{mismatch_count} cosines differ by more than {TOLERANCE}." if mismatch_count else 0)


if __name__ == "__main__":
    main()
