"""A source's directories as a tree, with the image count of each."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from fastssl_pipelines.sources.file_types import MAX_ILLUSTRATION_COUNT
from fastssl_pipelines.sources.name_parsing import is_archive, is_generic, make_word_set, strip_archive_suffix

MAX_OUTLIER_FRACTION = 0.05
DOCUMENTATION_NAMES = make_word_set("doc docs assets figures figs plots screenshots examples samples")


@dataclass(eq=False, slots=True)
class Node:
    name: str = ""  # without an archive suffix
    path: str = ""
    direct_count: int = 0  # of the images directly in the directory
    total_count: int = 0
    children: list["Node"] = field(default_factory=list)
    split: str | None = None  # set on the top directory of a split
    group_kind: str | None = None  # set if it holds related images, such as one patient's, and so is not a class

    @property
    def is_archive(self) -> bool:
        return is_archive(self.path)

    def list_subdirectory_names(self, skip_splits: bool = False) -> set[str]:
        """Return the casefolded names of the nearest descendants whose names are not generic or repeated."""
        names = set()
        for child in self.children:
            is_skipped = is_generic(child.name) or child.name == self.name or (skip_splits and child.split)
            names |= child.list_subdirectory_names(skip_splits) if is_skipped else {child.name.casefold()}
        return names

    def is_innermost_group(self) -> bool:
        """Whether it is a group directory with no descendant that could be a class."""
        below = (node for child in self.children for node in child.walk())
        return bool(self.group_kind) and all(node.group_kind or node.split or is_generic(node.name) for node in below)

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()


def is_negligible(count: int, total: int) -> bool:
    """Whether `count` of `total` images are more likely illustrations than data."""
    return count <= MAX_ILLUSTRATION_COUNT and count <= MAX_OUTLIER_FRACTION * total


def is_documentation(node: Node, parent: Node) -> bool:
    """The directory must also be small, since `docs` or `plots` can be a class."""
    mean_sibling_count = (parent.total_count - node.total_count) / max(1, len(parent.children) - 1)
    max_count = min(MAX_ILLUSTRATION_COUNT, mean_sibling_count / 2)
    return node.name.lower() in DOCUMENTATION_NAMES and node.total_count <= max_count


def build_tree(counts: Mapping[str, int]) -> Node:
    """Return the tree of the image `counts` by directory path, rooted at the deepest directory that holds them all."""
    nodes = {"": Node()}

    def get_node(path: str) -> Node:
        if path not in nodes:
            parent, _, name = path.rpartition("/")
            nodes[path] = Node(strip_archive_suffix(name), path)
            get_node(parent).children.append(nodes[path])
        return nodes[path]

    for path, count in counts.items():
        get_node(path).direct_count += count
    root = nodes[""]
    for node in reversed(list(root.walk())):
        node.total_count = node.direct_count + sum(child.total_count for child in node.children)
    while len(root.children) == 1 and not root.direct_count:
        root = root.children[0]
    return root
