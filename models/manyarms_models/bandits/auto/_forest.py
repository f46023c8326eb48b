"""An online forest of extremely randomised trees (Geurts et al. 2006) for each arm.

Trees cut the raw features, so they need no standardisation. They are grown in full, and regularised when they
are read, by hierarchical shrinkage (Agarwal et al. 2022).
"""

from collections.abc import Sequence

import numpy as np
from numpy import uint64

from manyarms_models.bandits.arms import restacked
from manyarms_models.bandits.auto._neighbours import TREES, Rows
from manyarms_models.compiling import compiled, inlined
from manyarms_models.state import State, Stateful

NODE = np.dtype(
    [
        ("cut", "<f8"),  # of a leaf: the weight from which it may try to split again
        ("mean", "<f8"),
        ("weight", "<f8"),
        ("scatter", "<f8"),  # Σ w (r - mean)², kept up for leaves only
        ("feature", "<i4"),  # -1 for a leaf
        ("child", "<i4"),  # of a leaf: the first of its rows. Of a free pair: the next free pair
    ]
)
USED, FREE, STREAM = range(3)  # in `pool`: the nodes ever taken, the first free pair, and the random state

GROWTH = 1.5
_CUTS = 12  # the best of this many valid cuts is taken
_DRAWS = 32
_FINE = 4.0
_COARSE = 40.0
_SCREENING_TREES = 12


class Forest(Stateful):
    """All arms' trees, in one pool of nodes.

    Each tree is rebuilt when its arm's rows have grown by half, from as many of the latest as will stay in
    `Rows` until the next time. The trees take turns, so no call rebuilds many.

    Attributes:
        nodes: The pool. Nodes are taken from it in pairs, so a right child follows its sibling.
        pool: `USED`, `FREE` and the state of the random stream.
        roots: Each tree's root, (arms, trees), or -1 before the first row.
        due: The number of rows at which each tree is next rebuilt.
    """

    stored = ("pool", "roots", "due")

    def __init__(self, arms: int, seed: int) -> None:
        self.nodes = np.zeros(0, NODE)
        self.pool = np.array([0, -1, np.random.default_rng([seed, 1]).integers(2**63)])
        self.roots = np.zeros((0, TREES), np.int64)
        self.due = np.zeros((0, TREES))
        self.resize([], arms)

    def screen(self, x: np.ndarray, prior: float, out: np.ndarray, column: int) -> None:
        """Write every arm's fine and coarse reading of a few trees to this column of `out` and the next."""
        _predict(self.nodes, self.roots, _SCREENING_TREES, x, prior, out, column)

    def predict(self, arm: int, x: np.ndarray, prior: float, out: np.ndarray, column: int) -> None:
        """Write one arm's readings of all its trees. `out` has one row."""
        _predict(self.nodes, self.roots[arm : arm + 1], TREES, x, prior, out, column)

    def add(self, arm: int, rows: Rows, min_scatter: float) -> None:
        """Learn the arm's latest row. A leaf splits once its rewards' squared error is over `min_scatter`."""
        data = (rows.x, rows.rewards, rows.weights, rows.links)
        done = 0
        while True:
            done = _add_row(
                self.nodes,
                self.pool,
                self.roots[arm],
                self.due[arm],
                *data,
                rows.seen,
                rows.capacity,
                min_scatter,
                done,
            )
            if done == TREES:
                return
            self._make_room(rows)

    def revise(self, arm: int, rows: Rows, slot: int, reward: float, min_scatter: float) -> None:
        """Give the row in this slot another reward, in `rows` and in every tree that holds it."""
        change = reward - rows.rewards[slot]
        rows.rewards[slot] = reward
        data = (rows.x, rows.rewards, rows.weights, rows.links)
        done = 0
        while True:
            done = _revise_row(self.nodes, self.pool, self.roots[arm], *data, slot, change, min_scatter, done)
            if done == TREES:
                return
            self._make_room(rows)

    def _make_room(self, rows: Rows) -> None:
        room = np.zeros(len(self.nodes) // 2 + 2 * len(rows) + 256, NODE)
        self.nodes = np.concatenate([self.nodes.view(np.uint8), room.view(np.uint8)]).view(NODE)

    def discount(self, factor: float) -> None:
        if factor < 1:
            self.nodes["weight"] *= factor
            self.nodes["scatter"] *= factor

    def resize(self, kept: Sequence[int], added: int) -> None:
        if len(kept) < len(self.roots):
            for root in np.delete(self.roots, list(kept), axis=0).ravel().tolist():
                _release(self.nodes, self.pool, root)
        staggered = GROWTH ** (np.arange(TREES) / TREES - 1)
        self.roots = restacked(self.roots, kept, np.full((added, TREES), -1))
        self.due = restacked(self.due, kept, np.tile(staggered, (added, 1)))

    def get_state(self) -> State:
        return super().get_state() | {"nodes": self.nodes[: self.pool[USED]].view(np.uint8).copy()}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self.nodes = np.array(state["nodes"]).view(NODE)


@compiled
def _predict(
    nodes: np.ndarray,
    roots: np.ndarray,
    trees: int,
    x: np.ndarray,
    prior: float,
    out: np.ndarray,
    column: int,
) -> None:
    """Read each arm's trees. Each step down a path adds its change of mean, shrunk by its weight.

    An arm's trees go down a level at a time, so that their cache misses overlap.
    """
    places = np.empty(trees, np.uint64)
    for arm in range(len(roots)):
        active = trees if roots[arm, 0] >= 0 else 0
        fine = 0.0
        for tree in range(active):
            places[tree] = roots[arm, tree]
            root = nodes[places[tree]]
            fine += (root.mean - prior) * root.weight / (root.weight + 1.0)
        coarse = fine
        while active:
            going_on = 0
            for tree in range(active):
                node = nodes[places[tree]]
                if node.feature >= 0:
                    place = uint64(node.child + (x[uint64(node.feature)] > node.cut))
                    child = nodes[place]
                    change = child.mean - node.mean
                    fine += change * node.weight / (node.weight + _FINE)
                    coarse += change * child.weight / (child.weight + _COARSE)
                    places[going_on] = place
                    going_on += 1
            active = going_on
        out[arm, column] = prior + fine / trees
        out[arm, column + 1] = prior + coarse / trees


@compiled
def _add_row(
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
    min_scatter: float,
    first_tree: int,
) -> int:
    """Add the latest row to the trees from `first_tree` on, until the pool may fill. Return the next one."""
    new = (seen - 1) % capacity
    window = int(capacity / GROWTH)
    members = np.empty(min(seen, capacity), np.int32)
    for tree in range(first_tree, len(roots)):
        if pool[USED] + 2 * len(members) > len(nodes):
            return tree
        count = 0
        if seen >= due[tree]:
            while due[tree] <= seen:
                due[tree] += min((GROWTH - 1) * due[tree], capacity - window - 1)
            _release(nodes, pool, roots[tree])
            roots[tree] = place = _take_pair(nodes, pool)
            for row in range(max(0, seen - window), seen):
                members[count] = row % capacity
                count += 1
        else:
            place = _descend(nodes, roots[tree], x, new, rewards[new], weights[new])
            leaf = nodes[place]
            links[tree, new] = leaf.child
            leaf.child = new
            row = new if leaf.scatter > min_scatter and leaf.weight >= leaf.cut else -1
            while row >= 0:
                members[count] = row
                count += 1
                row = links[tree, row]
        if count:
            _grow(nodes, pool, place, members[:count], x, rewards, weights, links[tree], min_scatter)
    return len(roots)


@compiled
def _revise_row(
    nodes: np.ndarray,
    pool: np.ndarray,
    roots: np.ndarray,
    x: np.ndarray,
    rewards: np.ndarray,
    weights: np.ndarray,
    links: np.ndarray,
    slot: int,
    change: float,
    min_scatter: float,
    first_tree: int,
) -> int:
    """Move the means on a row's path by its reward's change, and regrow its leaf. Return the next tree."""
    members = np.empty(len(rewards), np.int32)
    for tree in range(first_tree, len(roots)):
        leaf = roots[tree]
        path = [leaf]
        while nodes[leaf].feature >= 0:
            leaf = nodes[leaf].child + np.int64(x[nodes[leaf].feature, slot] > nodes[leaf].cut)
            path.append(leaf)
        count = 0
        holds_row = False
        row = nodes[leaf].child
        while row >= 0:
            members[count] = row
            count += 1
            holds_row |= row == slot
            row = links[tree, row]
        if pool[USED] + 2 * count > len(nodes):
            return tree
        if holds_row:
            for place in path:
                node = nodes[place]
                node.mean += change * weights[slot] / node.weight
            _grow(nodes, pool, leaf, members[:count], x, rewards, weights, links[tree], min_scatter)
    return len(roots)


@compiled
def _release(nodes: np.ndarray, pool: np.ndarray, root: int) -> None:
    """Give a tree's nodes back to the pool."""
    if root < 0:
        return
    nodes[root + 1].feature = -1
    pairs = [np.int64(root)]
    while pairs:
        pair = pairs.pop()
        for place in range(pair, pair + 2):
            if nodes[place].feature >= 0:
                pairs.append(np.int64(nodes[place].child))
        nodes[pair].child = pool[FREE]
        pool[FREE] = pair


@compiled
def _take_pair(nodes: np.ndarray, pool: np.ndarray) -> int:
    pair = pool[FREE]
    if pair >= 0:
        pool[FREE] = nodes[pair].child
        return pair
    pool[USED] += 2
    return pool[USED] - 2


@inlined
def _descend(nodes: np.ndarray, place: int, x: np.ndarray, row: int, reward: float, weight: float) -> int:
    """Add a row to the nodes on its path, and return its leaf."""
    while True:
        node = nodes[place]
        away = reward - node.mean
        node.weight += weight
        node.mean += away * weight / node.weight
        if node.feature < 0:
            node.scatter += weight * away * (reward - node.mean)
            return place
        place = node.child + (x[node.feature, row] > node.cut)


@compiled
def _grow(
    nodes: np.ndarray,
    pool: np.ndarray,
    top: int,
    members: np.ndarray,
    x: np.ndarray,
    rewards: np.ndarray,
    weights: np.ndarray,
    links: np.ndarray,
    min_scatter: float,
) -> None:
    """Grow a subtree over these rows at the node `top`."""
    scratch = np.empty((3, len(members)))
    pending = [(top, 0, len(members))]
    while pending:
        place, start, end = pending.pop()
        rows = members[start:end]
        node = nodes[place]
        _summarize(node, rows, rewards, weights, scratch)
        node.feature = -1
        node.cut = 0.0
        if node.scatter > min_scatter:
            _choose_cut(node, rows, x, scratch, pool)
        if node.feature < 0:
            node.child = -1
            for row in rows:
                links[row] = node.child
                node.child = row
            continue
        left = 0
        for i in range(len(rows)):
            row = rows[i]
            rows[i] = rows[left]
            rows[left] = row
            left += x[node.feature, row] <= node.cut
        children = _take_pair(nodes, pool)
        node.child = children
        pending.append((children, start, start + left))
        pending.append((children + 1, start + left, end))


@inlined
def _summarize(
    node: np.record, rows: np.ndarray, rewards: np.ndarray, weights: np.ndarray, scratch: np.ndarray
) -> None:
    """Set the node's statistics, and write its rows' weights and weighted residuals to `scratch`."""
    weight = 0.0
    total = 0.0
    for i in range(uint64(len(rows))):
        scratch[0, i] = weights[uint64(rows[i])]
        scratch[1, i] = rewards[uint64(rows[i])]
        weight += scratch[0, i]
        total += scratch[0, i] * scratch[1, i]
    mean = total / weight
    scatter = 0.0
    for i in range(uint64(len(rows))):
        residual = scratch[1, i] - mean
        scratch[1, i] = scratch[0, i] * residual
        scatter += scratch[1, i] * residual
    node.weight = weight
    node["mean"] = mean
    node.scatter = scatter


@compiled
def _choose_cut(
    node: np.record, rows: np.ndarray, x: np.ndarray, scratch: np.ndarray, pool: np.ndarray
) -> None:
    """Draw cuts between two random rows' values, and keep the one that lowers the squared error most."""
    size = len(rows)
    best = 0.0
    valid = 0
    # This stays if no cut is found, so that many equal rows are not scanned at every step.
    node.cut = 1.1 * node.weight if size > 16 else 0.0
    for _ in range(_DRAWS):
        feature = uint64(_uniform(pool) * len(x))
        first = x[feature, rows[int(_uniform(pool) * size)]]
        second = x[feature, rows[int(_uniform(pool) * size)]]
        cut = first + (second - first) * _uniform(pool)
        count = 0
        left = 0.0
        residual = 0.0
        for i in range(uint64(size)):
            below = x[feature, uint64(rows[i])] <= cut
            count += below
            left += below * scratch[0, i]
            residual += below * scratch[1, i]
        if count == 0 or count == size:
            continue
        gain = residual**2 / (left * max(node.weight - left, 1e-12 * node.weight))
        rounding = 1e-6 * best + 1e-9 * node.scatter / node.weight  # which would depend on the rewards' unit
        if not valid or gain > best + rounding:
            best = gain
            node.feature = feature
            node.cut = cut
        valid += 1
        if valid == min(_CUTS, 2 * size - 3):  # a few rows can be divided in few ways
            return


@inlined
def _uniform(pool: np.ndarray) -> float:
    """Draw by SplitMix64. Its state is one number, which is stored with the forest."""
    bits = uint64(pool[STREAM]) + uint64(0x9E3779B97F4A7C15)
    pool[STREAM] = bits
    bits = (bits ^ (bits >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> uint64(27))) * uint64(0x94D049BB133111EB)
    return np.int64((bits ^ (bits >> uint64(31))) >> uint64(11)) * 2.0**-53
