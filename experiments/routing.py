"""Route prompts between a small and a large language model, with 30% allowed on the large one.

The prompts and both models are made up. Put your own calls and your own grader in `ask`.
"""

import numpy as np

import manyarms

COSTS = {"small": 0.0, "large": 1.0}
TASKS = {  # each kind of prompt, and the chance that the small and the large model answer it well
    "What is the capital of {place}?": (0.95, 0.96),
    "Write a short greeting for a friend in {place}.": (0.93, 0.95),
    "Translate 'the train is late' for a traveller in {place}.": (0.85, 0.93),
    "Summarise this note: we moved the launch in {place} by {number} days.": (0.88, 0.92),
    "List three dishes that people eat in {place}.": (0.92, 0.94),
    "Prove that the sum of the first {number} odd numbers is a square.": (0.30, 0.85),
    "My program deadlocks with {number} threads. Find the race condition.": (0.35, 0.88),
}
PLACES = ["Peru", "Kenya", "Norway", "Vietnam", "Canada", "Egypt"]
rng = np.random.default_rng(0)


def new_request() -> tuple[dict[str, str], str]:
    """Return what the router sees, and the kind of task, which it does not."""
    task = list(TASKS)[rng.integers(len(TASKS))]
    prompt = task.format(place=rng.choice(PLACES), number=rng.integers(2, 100))
    return {"prompt": prompt, "plan": str(rng.choice(["free", "pro"]))}, task


def ask(model: str, task: str) -> float:
    """Return 1 for a good answer, and 0 otherwise."""
    return float(rng.random() < TASKS[task][model == "large"])


examples = [new_request()[0] for _ in range(50)]
router = manyarms.AutoBandit(["small", "large"], examples, budget=0.3, seed=0)
rewards = []
for _ in range(3000):
    request, task = new_request()
    model = router.choose(request)
    rewards.append(ask(model, task))
    router.learn(request, model, rewards[-1], cost=COSTS[model])

at_random = np.mean(list(TASKS.values()), axis=0) @ [0.7, 0.3]
print(f"Good answers: {np.mean(rewards):.0%}, where routing at random gets {at_random:.0%}.")
print(f"Share on the large model: {router.spending().mean_cost:.0%}.")
