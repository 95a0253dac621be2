"""The token tree: candidate continuations that share their common prefixes."""

from collections.abc import Collection, Iterable

ROOT = 0
NO_PARENT = -1


class TokenTree:
    """Nodes are numbered as they are added. The root holds the text's last certain token."""

    def __init__(self, root_token: int) -> None:
        self.tokens = [root_token]
        self.parents = [NO_PARENT]
        self.children: list[dict[int, int]] = [{}]  # token -> node

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, parent: int, token: int) -> int:
        """The child of `parent` that holds `token`, made if there is none."""
        node = self.children[parent].setdefault(token, len(self))
        if node == len(self):
            self.tokens.append(token)
            self.parents.append(parent)
            self.children.append({})
        return node

    def follow(self, tokens: Iterable[int]) -> list[int]:
        """The path from the root along `tokens`, for as far as the tree holds them."""
        path = [ROOT]
        for token in tokens:
            if token not in self.children[path[-1]]:
                break
            path.append(self.children[path[-1]][token])
        return path

    def depth_first(self, keep: Collection[int]) -> "TokenTree":
        """A copy in depth-first order, of the root and the nodes whose whole path is in `keep`."""
        ordered = TokenTree(self.tokens[ROOT])
        stack = [(child, ROOT) for child in reversed(self.children[ROOT].values())]
        while stack:
            node, new_parent = stack.pop()
            if node in keep:
                copy = ordered.add(new_parent, self.tokens[node])
                stack += [(child, copy) for child in reversed(self.children[node].values())]
        return ordered
