"""Small tasks of each kind for lm-evaluation-harness, whose own need their data sets."""

import json
from pathlib import Path

from tests.support import TEXT, write_lines

WORDS = TEXT.split()
KINDS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
    }
    | {"metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]},
    "last word": {"output_type": "loglikelihood", "doc_to_target": " {{choices[0]}}"}
    | {"metric_list": [{"metric": "perplexity"}, {"metric": "acc"}]},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "long"}
    | {"metric_list": [{"metric": "bits_per_byte"}], "num_fewshot": 0},
    "free": {"output_type": "generate_until", "doc_to_target": "{{choices[0]}}"}
    | {"generation_kwargs": {"until": ["e", "\n"], "max_gen_toks": 12, "do_sample": False}}
    | {"metric_list": [{"metric": "exact_match"}], "gen_prefix": "So"},
}


def write_tasks(count=6):
    def words(start, length):
        return " ".join(WORDS[start : start + length])

    rows = [
        {"question": words(50 * n, 2 + 3 * n), "gold": n % 3, "long": words(90 * n, 5 + 30 * n)}
        | {"choices": [words(7 * n + at, 1 + at) for at in range(3)]}
        for n in range(count)
    ]
    Path("tasks").mkdir()
    data = str(Path(write_lines("tasks/rows.jsonl", rows)).resolve())
    for name, own in KINDS.items():
        usual = {"task": name, "dataset_path": "json", "test_split": "test"}
        usual |= {"dataset_kwargs": {"data_files": {"test": data}, "cache_dir": "tasks/cache"}}
        usual |= {"doc_to_text": "Q: {{question}}\nA:", "fewshot_split": "test"}
        Path(f"tasks/{name}.yaml").write_text(json.dumps(usual | own))
