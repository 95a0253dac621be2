"""The token tree: candidate continuations that share their common prefixes."""

from collections.abc import Container, Iterable

from specc.runtime.execution.sequence import NO_PARENT

ROOT = 0


class TokenTree:
    """Nodes are numbered as they are added. The root holds the last certain token."""

    def __init__(self, root_token: int) -> None:
        self.tokens = [root_token]
        self.parents = [NO_PARENT]
        self.depths = [0]
        self.children: list[dict[int, int]] = [{}]  # Each node's children, by their tokens.

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, parent: int, token: int) -> int:
        """Returns the child of `parent` that holds `token`, and makes it if there is none."""
        node = self.children[parent].setdefault(token, len(self.tokens))
        if node == len(self.tokens):
            self.tokens.append(token)
            self.parents.append(parent)
            self.depths.append(self.depths[parent] + 1)
            self.children.append({})
        return node

    def path_to(self, node: int) -> list[int]:
        """The nodes from the root to `node`, both included."""
        path = [node]
        while path[-1] != ROOT:
            path.append(self.parents[path[-1]])
        return path[::-1]

    def follow(self, tokens: Iterable[int]) -> list[int]:
        """The path from the root along `tokens`, for as far as the tree holds them."""
        path = [ROOT]
        for token in tokens:
            if token not in self.children[path[-1]]:
                break
            path.append(self.children[path[-1]][token])
        return path

    def depth_first(self, keep: Container[int]) -> list[int]:
        """The root and the nodes whose whole path is in `keep`, in depth-first order."""
        order, stack = [], [ROOT]
        while stack:
            order.append(stack.pop())
            stack += [
                child for child in reversed(self.children[order[-1]].values()) if child in keep
            ]
        return order
