"""Pass the merged, unevaluated config to a component as an ordinary argument.

MONAI gives a component only its own evaluated arguments, and accepts misspelled overrides silently. Every runnable
config therefore ends with ``CAPTURE_YAML``. The macro ``%`` copies the whole merged config, including overrides, and
``!!pairs`` wraps the copy in a tuple, whose content MONAI does not evaluate.
"""

from typing import Any

CAPTURE_KEYS = ("merged_config", "config_copy")
CAPTURE_REFERENCE = "@merged_config"
CAPTURE_YAML = 'config_copy: &copy {entries: "%"}\nmerged_config: !!pairs [copy: *copy]\n'

MergedConfig = list[tuple[str, dict[str, Any]]]


def extract_entries(merged_config: MergedConfig) -> dict[str, Any]:
    """Return the unevaluated entries that ``@merged_config`` holds, including ``_meta_``."""
    [(_, config_copy)] = merged_config
    # Each parse expands the macro again, inside the previous copy. Copies A, B, C nest as A B A C A B A, so the middle
    # one is the latest. Restoring the macro stops the growth and lets the next parse see later overrides.
    copies, entries = [], config_copy["entries"]
    while isinstance(entries, dict):
        copies.append(entries)
        entries = entries["config_copy"]["entries"]
    if copies:
        latest = {key: value for key, value in copies[len(copies) // 2].items() if key not in CAPTURE_KEYS}
        config_copy.update(entries="%", latest=(restore_hash_characters(latest),))
    return config_copy["latest"][0]


def restore_hash_characters(node: Any) -> Any:
    """Undo MONAI's replacement of ``#`` by ``::``, which also affects file names. Expressions are left unchanged."""
    if isinstance(node, dict):
        return {key: restore_hash_characters(value) for key, value in node.items()}
    if isinstance(node, list):
        return [restore_hash_characters(item) for item in node]
    return node.replace("::", "#") if isinstance(node, str) and not node.startswith("$") else node
