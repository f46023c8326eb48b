"""An online forest of extremely randomised trees (Geurts et al. 2006) for each arm.

Trees cut the raw features, so they need no standardisation. They are grown in full, and regularised when they
are read, by hierarchical shrinkage (Agarwal et al. 2022).
"""

from collections.abc import Sequence

import numpy as np
from numpy import uint64

from manyarms_models.bandits.arms import restacked
from manyarms_models.bandits.auto._neighbours import ArmRows
from manyarms_models.compiling import in_place, inlined
from manyarms_models.state import State, Stateful

NODE = np.dtype(
    [
        ("cut", "<f8"),  # the split threshold; for a leaf, the weight at which it may try to split again
        ("mean", "<f8"),
        ("weight", "<f8"),
        ("scatter", "<f8"),  # Σ w (r - mean)², kept up for leaves only
        ("feature", "<i4"),  # -1 for a leaf
        ("child", "<i4"),  # the left child; for a leaf, its first row; for a free pair, the next free pair
    ]
)
USED, FREE, STREAM = range(3)  # in `pool`: the nodes ever taken, the first free pair, and the random state
_TASKS, _MEMBERS, _STACK = range(3)  # the rows of `Forest._indices`. A task is a tree, then its leaf or -1
FINE, COARSE = 3, 4  # the columns of the lightly and the heavily shrunk forest prediction

TREES = 48
GROWTH = 1.5
_CUTS = 12  # the best of this many valid cuts is taken
_DRAWS = 32
_MASK = uint64(0xFFFF)
_FINE_SHRINKAGE = 4.0
_COARSE_SHRINKAGE = 40.0
_SCREENING_TREES = 12


class Forest(Stateful):
    """All arms' trees, in one pool of nodes.

    A tree is rebuilt whenever its arm's rows have grown by half. The rebuild uses the latest rows, as many as
    `ArmRows` will still hold at the next rebuild. Rebuilds are staggered, so that no call does many.

    Attributes:
        nodes: The pool. Nodes are taken from it in pairs, so a right child follows its sibling.
        pool: `USED`, `FREE` and the state of the random stream.
        roots: Each tree's root, (arms, trees), or -1 before the first row.
        due: The number of rows at which each tree is next rebuilt.
    """

    stored = ("pool", "roots", "due")

    def __init__(self, arms: int, seed: int, capacity: int) -> None:
        self.nodes = np.zeros(0, NODE)
        self.pool = np.array([0, -1, np.random.default_rng([seed, 1]).integers(2**63)])
        self.roots = np.zeros((0, TREES), np.int64)
        self.due = np.zeros((0, TREES))
        self._indices = np.empty(
            (3, 2 * capacity + 2 * TREES), np.int64
        )  # this and the next are scratch space
        self._numbers = np.empty((2, capacity))
        self.resize([], arms)

    def screen(self, x: np.ndarray, prior: float, out: np.ndarray) -> None:
        """Predict every arm from a few of its trees, and write the results to the arm's row of `out`."""
        _predict(self.nodes, self.roots, 0, len(out), _SCREENING_TREES, x, prior, self._indices, out)

    def predict(self, arm: int, x: np.ndarray, prior: float, out: np.ndarray) -> None:
        """Predict one arm from all its trees, and write the results to the arm's row of `out`."""
        _predict(self.nodes, self.roots, arm, arm + 1, self.roots.shape[1], x, prior, self._indices, out)

    def add(self, arm: int, rows: ArmRows, x: np.ndarray, min_scatter: float) -> None:
        """Learn the arm's latest row. A leaf splits once its rewards' squared error is over `min_scatter`."""
        slot = (rows.seen - 1) % rows.capacity
        trees = self.nodes, self.roots[arm], self.due[arm], rows.links
        row = x, slot, rows.rewards[slot], rows.weights[slot], rows.seen, min_scatter, self._indices
        if count := _descend(*(trees + row)):
            self._regrow(arm, rows, count, min_scatter)

    def revise(self, arm: int, rows: ArmRows, slot: int, reward: float, min_scatter: float) -> None:
        """Replace the reward of the row in `slot`, both in `rows` and in every tree that holds the row."""
        change = rows.weights[slot] * (reward - rows.rewards[slot])
        rows.rewards[slot] = reward
        count = _shift_means(self.nodes, self.roots[arm], rows.x, rows.links, slot, change, self._indices)
        self._regrow(arm, rows, count, min_scatter)

    def _regrow(self, arm: int, rows: ArmRows, count: int, min_scatter: float) -> None:
        """Regrow the first `count` leaves and trees that `_indices` lists, enlarging the pool as needed."""
        data = rows.x, rows.rewards, rows.weights, rows.links, rows.seen, rows.capacity
        trees_and_rows = self.pool, self.roots[arm], self.due[arm], *data
        while count := _regrow(self.nodes, *trees_and_rows, count, min_scatter, self._indices, self._numbers):
            room = np.zeros(len(self.nodes) // 2 + 2 * len(rows) + 256, NODE)
            self.nodes = np.concatenate([self.nodes.view(np.uint8), room.view(np.uint8)]).view(NODE)

    def discount(self, factor: float) -> None:
        if factor < 1:
            self.nodes["weight"] *= factor
            self.nodes["scatter"] *= factor

    def resize(self, kept: Sequence[int], added: int) -> None:
        if len(kept) < len(self.roots):
            for root in np.delete(self.roots, list(kept), axis=0).ravel().tolist():
                _release(self.nodes, self.pool, root, self._indices[_STACK])
        trees = self.roots.shape[1]
        staggered = GROWTH ** (np.arange(trees) / trees - 1)
        self.roots = restacked(self.roots, kept, np.full((added, trees), -1))
        self.due = restacked(self.due, kept, np.tile(staggered, (added, 1)))

    def get_state(self) -> State:
        return super().get_state() | {"nodes": self.nodes[: self.pool[USED]].view(np.uint8).copy()}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self.nodes = np.array(state["nodes"]).view(NODE)


@in_place
def _predict(
    nodes: np.ndarray,
    roots: np.ndarray,
    first_arm: int,
    end_arm: int,
    trees: int,
    x: np.ndarray,
    prior: float,
    indices: np.ndarray,
    out: np.ndarray,
) -> None:
    """Predict with hierarchical shrinkage: sum the changes of mean along a path, shrunk by node weight.

    An arm's trees go down a level at a time, so that their cache misses overlap.
    """
    places = indices[_STACK]
    for arm in range(first_arm, end_arm):
        active = trees if roots[arm, 0] >= 0 else 0
        fine = 0.0
        for tree in range(active):
            places[tree] = roots[arm, tree]
            root = nodes[places[tree]]
            fine += (root.mean - prior) * root.weight / (root.weight + 1.0)
        coarse = fine
        while active:
            going_on = 0
            for tree in range(uint64(active)):
                node = nodes[uint64(places[tree])]
                if node.feature >= 0:
                    place = node.child + (x[uint64(node.feature)] > node.cut)
                    child = nodes[uint64(place)]
                    change = child.mean - node.mean
                    fine += change * node.weight / (node.weight + _FINE_SHRINKAGE)
                    coarse += change * child.weight / (child.weight + _COARSE_SHRINKAGE)
                    places[uint64(going_on)] = place
                    going_on += 1
            active = going_on
        out[arm, FINE] = prior + fine / trees
        out[arm, COARSE] = prior + coarse / trees


@in_place
def _descend(
    nodes: np.ndarray,
    roots: np.ndarray,
    due: np.ndarray,
    links: np.ndarray,
    x: np.ndarray,
    slot: int,
    reward: float,
    weight: float,
    seen: int,
    min_scatter: float,
    indices: np.ndarray,
) -> int:
    """Add a row to the nodes on its paths. List and count the leaves to split and the trees to rebuild."""
    tasks = indices[_TASKS]
    trees = indices[_MEMBERS]
    places = indices[_STACK]
    count = active = 0
    for tree in range(len(roots)):
        if seen >= due[tree]:
            tasks[2 * count] = tree
            tasks[2 * count + 1] = -1
            count += 1
        else:
            trees[active] = tree
            places[active] = roots[tree]
            active += 1
    while active:
        going_on = 0
        for index in range(uint64(active)):
            node = nodes[uint64(places[index])]
            away = reward - node.mean
            node.weight += weight
            node.mean += away * weight / node.weight
            if node.feature >= 0:
                trees[uint64(going_on)] = trees[index]
                places[uint64(going_on)] = node.child + (x[uint64(node.feature)] > node.cut)
                going_on += 1
                continue
            node.scatter += weight * away * (reward - node.mean)
            links[trees[index], slot] = node.child
            node.child = slot
            if node.scatter > min_scatter and node.weight >= node.cut:
                tasks[2 * count] = trees[index]
                tasks[2 * count + 1] = places[index]
                count += 1
        active = going_on
    return count


@in_place
def _shift_means(
    nodes: np.ndarray,
    roots: np.ndarray,
    x: np.ndarray,
    links: np.ndarray,
    slot: int,
    change: float,
    indices: np.ndarray,
) -> int:
    """Add `change` in a row's weighted reward to the means on its paths. List and count the row's leaves."""
    path = indices[_STACK]
    count = 0
    for tree in range(len(roots)):
        depth = 0
        path[0] = roots[tree]
        while nodes[path[depth]].feature >= 0:
            node = nodes[path[depth]]
            depth += 1
            path[depth] = node.child + (x[node.feature, slot] > node.cut)
        row = nodes[path[depth]].child
        while row >= 0 and row != slot:
            row = links[tree, row]
        if row == slot:
            for place in path[:depth]:
                node = nodes[place]
                node.mean += change / node.weight
            indices[_TASKS, 2 * count] = tree
            indices[_TASKS, 2 * count + 1] = path[depth]
            count += 1
    return count


@in_place
def _regrow(
    nodes: np.ndarray,
    pool: np.ndarray,
    roots: np.ndarray,
    due: np.ndarray,
    x: np.ndarray,
    rewards: np.ndarray,
    weights: np.ndarray,
    links: np.ndarray,
    seen: int,
    capacity: int,
    count: int,
    min_scatter: float,
    indices: np.ndarray,
    numbers: np.ndarray,
) -> int:
    """Regrow the listed leaves and trees, last first, while the pool has room. Return how many are left."""
    members = indices[_MEMBERS]
    stack = indices[_STACK]
    window = int(capacity / GROWTH)
    while count and pool[USED] + 2 * min(seen, capacity) <= len(nodes):
        count -= 1
        tree = indices[_TASKS, 2 * count]
        place = indices[_TASKS, 2 * count + 1]
        end = 0
        if place < 0:
            while due[tree] <= seen:
                due[tree] += min((GROWTH - 1) * due[tree], capacity - window - 1.0)
            _release(nodes, pool, roots[tree], stack)
            roots[tree] = place = _take_pair(nodes, pool)
            end = min(seen, window)
            for index in range(end):
                members[index] = (seen - end + index) % capacity
        else:
            row = nodes[place].child
            while row >= 0:
                members[end] = row
                end += 1
                row = links[tree, row]

        # The node's rows are members[start:end]. Each right sibling waits on the stack, with its end.
        start = waiting = 0
        while True:
            node = nodes[place]
            _choose_cut(node, members[start:end], x, rewards, weights, min_scatter, numbers, pool)
            if node.feature >= 0:
                left = start
                for index in range(uint64(start), uint64(end)):
                    row = members[index]
                    members[index] = members[uint64(left)]
                    members[uint64(left)] = row
                    left += x[uint64(node.feature), uint64(row)] <= node.cut
                node.child = place = _take_pair(nodes, pool)
                stack[waiting] = place + 1
                stack[waiting + 1] = end
                waiting += 2
                end = left
                continue
            node.child = -1
            for index in range(start, end):
                links[tree, members[index]] = node.child
                node.child = members[index]
            if not waiting:
                break
            waiting -= 2
            place, start, end = stack[waiting], end, stack[waiting + 1]
    return count


@inlined
def _release(nodes: np.ndarray, pool: np.ndarray, root: int, pairs: np.ndarray) -> None:
    """Give a tree's nodes back to the pool. `pairs` is scratch space."""
    waiting = 0
    if root >= 0:
        nodes[root + 1].feature = -1
        pairs[0] = root
        waiting = 1
    while waiting:
        waiting -= 1
        pair = pairs[waiting]
        for place in range(pair, pair + 2):
            pairs[waiting] = nodes[place].child
            waiting += nodes[place].feature >= 0
        nodes[pair].child = pool[FREE]
        pool[FREE] = pair


@inlined
def _take_pair(nodes: np.ndarray, pool: np.ndarray) -> int:
    pair = pool[FREE]
    if pair >= 0:
        pool[FREE] = nodes[pair].child
    else:
        pair = pool[USED]
        pool[USED] += 2
    return pair


@in_place
def _choose_cut(
    node: np.record,
    rows: np.ndarray,
    x: np.ndarray,
    rewards: np.ndarray,
    weights: np.ndarray,
    min_scatter: float,
    numbers: np.ndarray,
    pool: np.ndarray,
) -> None:
    """Set a node's statistics and, if its rewards vary, choose the best of several random splits.

    Each candidate threshold lies between the feature values of two random rows.
    """
    size = len(rows)
    weight = total = scatter = 0.0
    for i in range(uint64(size)):
        numbers[0, i] = weights[uint64(rows[i])]
        numbers[1, i] = rewards[uint64(rows[i])]
        weight += numbers[0, i]
        total += numbers[0, i] * numbers[1, i]
    mean = total / weight
    for i in range(uint64(size)):
        residual = numbers[1, i] - mean
        numbers[1, i] = numbers[0, i] * residual
        scatter += numbers[1, i] * residual
    node.weight = weight
    node["mean"] = mean
    node.scatter = scatter
    node.feature = -1
    # If no split is found, wait until the leaf has 10% more weight, so that many equal rows are not scanned
    # at every step.
    node.cut = 1.1 * weight if size > 16 and scatter > min_scatter else 0.0
    best = 0.0
    valid = 0
    for _ in range(_DRAWS if scatter > min_scatter else 0):
        bits = _random_bits(pool)  # 64 bits supply the four draws below
        feature = (bits >> uint64(40)) * uint64(len(x)) >> uint64(24)
        first = x[feature, uint64(rows[(bits & _MASK) * uint64(size) >> uint64(16)])]
        second = x[feature, uint64(rows[(bits >> uint64(16) & _MASK) * uint64(size) >> uint64(16)])]
        cut = first + (second - first) * ((np.int64(bits >> uint64(32) & uint64(255)) + 0.5) / 256)
        count = 0
        left = residual = 0.0
        for i in range(uint64(size)):
            below = x[feature, uint64(rows[i])] <= cut
            count += below
            left += below * numbers[0, i]
            residual += below * numbers[1, i]
        if count == 0 or count == size:
            continue
        gain = residual * residual / (left * max(weight - left, 1e-12 * weight))
        # A tolerance, so that the rewards' unit cannot decide ties.
        rounding = 1e-6 * best + 1e-9 * scatter / weight
        if not valid or gain > best + rounding:
            best = gain
            node.feature = feature
            node.cut = cut
        valid += 1
        if valid == min(_CUTS, 2 * size - 3):  # a few rows can be divided in few ways
            return


@inlined
def _random_bits(pool: np.ndarray) -> uint64:
    """Draw 64 random bits by SplitMix64, whose state is one number that is stored with the forest."""
    bits = uint64(pool[STREAM]) + uint64(0x9E3779B97F4A7C15)
    pool[STREAM] = bits
    bits = (bits ^ (bits >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> uint64(27))) * uint64(0x94D049BB133111EB)
    return bits ^ (bits >> uint64(31))
