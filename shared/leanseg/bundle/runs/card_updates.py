"""Update the generated text of a model card that the user may have edited."""

import re


def split_sections(card: str) -> list[tuple[str, str]]:
    """Return the heading and the full text of each section. The text before the first ``##`` has the heading ``""``."""
    preamble, *sections = re.split(r"(?m)^(?=## )", card)
    return [("", preamble), *((section.partition("\n")[0].strip(), section) for section in sections)]


def merge_model_card(current: str, previous_generated: str, new_generated: str) -> str:
    """Apply the change from ``previous_generated`` to ``new_generated`` to the user's ``current`` card.

    A section whose generated text is unchanged stays as it is. In any other, the lines that the user added follow the
    new text.
    """
    previous_sections, new_sections = dict(split_sections(previous_generated)), dict(split_sections(new_generated))
    merged = []
    for heading, text in split_sections(current):
        previous, new = previous_sections.get(heading, ""), new_sections.pop(heading, None)
        if new is not None and new != previous:
            generated_lines = {*previous.splitlines(), *new.splitlines()} - {""}
            user_text = "\n".join(line for line in text.splitlines() if line not in generated_lines).strip()
            text = new.rstrip() + "\n\n" + re.sub(r"\n{3,}", "\n\n", user_text) + "\n\n" if user_text else new
        merged.append(text)
    merged += [f"\n{text}" for heading, text in new_sections.items() if heading not in previous_sections]
    return "".join(merged)
