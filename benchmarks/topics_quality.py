"""Accuracy of `score topics --topics`, by each method, with no training."""

import csv
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

from common import SENTMILL, create_argument_parser, read_columns, run_timed


def main() -> None:
    data = create_argument_parser(__doc__).parse_args().data
    classes = (data / "ag_news/classes.txt").read_text().splitlines()
    news_classes, titles, descriptions = read_columns(data / "ag_news/test.csv", header=False)
    news = [f"{title}. {text}" for title, text in zip(titles, descriptions, strict=True)]
    news_topics = [classes[int(number) - 1] for number in news_classes]
    examples = defaultdict(list)
    for text, intent in zip(*read_columns(data / "banking77/train.csv"), strict=True):
        examples[intent].append(text)
    names = [(intent, "") for intent in examples]
    example_rows = [(intent, text) for intent, texts in examples.items() for text in texts[:: len(texts) // 5][:5]]
    cases = {
        "AG News test, 4 names": (news, news_topics, [(name, "") for name in classes]),
        "Banking77 train, 77 names": (*read_columns(data / "banking77/train.csv"), names),
        "Banking77 test, 77 names": (*read_columns(data / "banking77/test.csv"), names),
        "Banking77 test, names and 5 training texts each": (
            *read_columns(data / "banking77/test.csv"),
            names + example_rows,
        ),
    }
    print("| Data and topics | `sentence` | `words` |\n| --- | ---: | ---: |")
    with TemporaryDirectory() as scratch:
        source, topics_path, output = (Path(scratch, name) for name in ("texts.csv", "topics.csv", "out.csv"))
        for case, (texts, expected_topics, topics) in cases.items():
            for path, rows in ((source, [("text",), *zip(texts)]), (topics_path, [("topic", "text"), *topics])):
                with path.open("w", newline="") as file:
                    csv.writer(file).writerows(rows)
            cells = []
            for method in ("sentence", "words"):
                command = ("score", "topics", source, "--topics", topics_path, "--method", method, "-o", output)
                run = run_timed(*SENTMILL, *command, "--overwrite", home=Path(scratch, "home"))
                correct_count = sum(
                    predicted == expected
                    for predicted, expected in zip(read_columns(output)[1], expected_topics, strict=True)
                )
                cells.append(f"{correct_count / len(expected_topics):.3f} in {run.seconds:.0f} s")
            print(f"| {case} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
