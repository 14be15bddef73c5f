"""Made-up samples files, in the layout that lm-evaluation-harness writes with --log_samples."""

import hashlib
import json
from pathlib import Path

import numpy as np


def _line(k, doc, target, requests, resps, filtered, name, metrics):
    def digest(text):
        return hashlib.sha256(text.encode()).hexdigest()

    arguments = {f"gen_args_{i}": {"arg_0": a, "arg_1": b} for i, (a, b) in enumerate(requests)}
    return {
        "doc_id": k,
        "doc": doc,
        "target": target,
        "arguments": arguments,
        "resps": resps,
        "filtered_resps": filtered,
        "filter": name,
        "metrics": list(metrics),
        "doc_hash": digest(json.dumps(doc, indent=2)),
        "prompt_hash": digest(requests[0][0]),
        "target_hash": digest(target),
        **metrics,
    }


def generative(n):
    """Each question has a line for each of two filters, and the lenient one accepts more."""
    luck, lines = np.random.default_rng(0).random(n), []
    settings = {"until": ["Question:", "</s>"], "do_sample": True, "temperature": 0.7}
    for name, rate in ("strict-match", 0.3), ("flexible-extract", 0.4):
        for k in range(n):
            doc = {"question": f"Ann has {k} figs and buys 2. How many?", "answer": f"#### {k + 2}"}
            said = str(k + 2 + (luck[k] >= 0.4))
            requests = [(f"Question: {doc['question']}\nAnswer:", settings)]
            is_right = luck[k] < rate
            kept = said if is_right or rate == 0.4 else "[invalid]"
            metrics = {"exact_match": float(is_right)}
            lines.append(_line(k, doc, doc["answer"], requests, [[said]], [kept], name, metrics))
    return lines


def multiple_choice(n, subject="science"):
    """One line for each question, with three to five choices. A few are labelled by letters."""
    rng, lines = np.random.default_rng(1), []
    for k in range(n):
        texts = [f"choice {'x' * rng.integers(1, 4)}{i}" for i in range(3 + k % 3)]
        gold, labels = int(rng.integers(3)), ("ABCDE" if k % 20 == 7 else "12345")[: len(texts)]
        doc = {
            "id": f"{subject}_{k}",
            "question": f"Which is fact {k} of {subject}?",
            "choices": {"text": texts, "label": list(labels)},
            "answerKey": labels[gold],
        }
        logs = -5 + rng.normal(size=len(texts)) + 1.5 * (np.arange(len(texts)) == gold)
        answers = [[str(x), "False"] for x in logs]
        metrics = {
            "acc": float(logs.argmax() == gold),
            "acc_norm": float((logs / [*map(len, texts)]).argmax() == gold),
        }
        requests = [(f"Question: {doc['question']}\nAnswer:", f" {text}") for text in texts]
        resps = [[answer] for answer in answers]
        lines.append(_line(k, doc, str(gold), requests, resps, answers, "none", metrics))
    return lines


def write(path, lines):
    Path(path).write_text("".join(json.dumps(line) + "\n" for line in lines))
