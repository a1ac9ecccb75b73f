"""`python -m bench.decisions cost|labels|chat`: the cost and accuracy of typed questions."""

import argparse
import asyncio
import json
import re
import time
import uuid
from collections import Counter

from bench.decision_cases import CASES
from bench.servers import corral_command, running

_STATE_TOKENS = 1000


async def _post(session, path, **body):
    async with session.post(path, json=body) as response:
        return await response.json()


async def cost(session):
    """Each request has a salt of its own, so that it finds nothing in the cache."""
    text = " ".join(str(state) for state, _, _ in CASES * 3)
    tokens = (await _post(session, "/tokenize", content=text))["tokens"][:_STATE_TOKENS]
    state = (await _post(session, "/detokenize", tokens=tokens))["content"]
    different = list({each["instructions"]: each for _, each, _ in CASES}.values())
    seconds = {}
    for count in (1, 10):
        questions, start = dict(enumerate(different[:count])), time.perf_counter()
        body = {"state": state, "questions": questions, "cache_salt": uuid.uuid4().hex}
        usage = (await _post(session, "/v1/systemone", **body))["usage"]
        seconds[count] = time.perf_counter() - start
        computed = usage["input_tokens"] - usage["cached_tokens"]
        print(f"{count} questions: {seconds[count]:.2f} s, {computed} tokens computed")
    print(f"{seconds[10] / seconds[1]:.2f}x")


async def _by_labels(session, state, question):
    reply = await _post(session, "/v1/systemone", state=state, questions={"q": question})
    answer = reply["answers"]["q"]
    if question["type"] == "noul":
        return "yes" if answer["noul"] > 0.5 else "no"
    return max(answer["probabilities"], key=answer["probabilities"].get)


async def _by_chat(session, state, question):
    """A greedy reply in words, which counts for the option that it names first."""
    criteria = question.get("criteria") or dict.fromkeys(["yes", "no"])
    if isinstance(criteria, list):
        keys, shown = {level: str(at) for at, level in enumerate(criteria)}, criteria
    else:
        keys = {key: key for key in criteria}
        shown = [f"{key} ({means})" if means else key for key, means in criteria.items()]
    text = (
        f"{state if isinstance(state, str) else json.dumps(state)}\n\n"
        f"Question: {question['instructions']}\nAnswer with only one of: {'; '.join(shown)}."
    )
    body = {"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 32}
    reply = (await _post(session, "/v1/chat/completions", **body))["choices"][0]["message"]
    # The last word is what tells the levels of a score apart, however a reply words the rest.
    words = {name.split()[-1]: key for name, key in keys.items()} | {"mixed": "1"}
    named = re.search(rf"\b({'|'.join(words)})\b", reply["content"].lower())
    return words[named[1]] if named else None


async def accuracy(session, ask):
    right, asked, unnamed, start = Counter(), Counter(), 0, time.perf_counter()
    for state, question, label in CASES:
        answer = await ask(session, state, question)
        asked[question["type"]] += 1
        right[question["type"]] += answer == label
        unnamed += answer is None
    print(", ".join(f"{kind} {right[kind]}/{asked[kind]}" for kind in asked))
    seconds = time.perf_counter() - start
    print(f"{right.total()}/{asked.total()} right, {unnamed} named no option, {seconds:.0f} s")


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["cost", "labels", "chat"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M")
    arguments = parser.parse_args()
    async with running(corral_command(arguments.model)) as session:
        if arguments.measure == "cost":
            await cost(session)
        else:
            await accuracy(session, _by_labels if arguments.measure == "labels" else _by_chat)


if __name__ == "__main__":
    asyncio.run(main())
