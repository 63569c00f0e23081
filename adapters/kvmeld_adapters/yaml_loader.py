"""PyYAML's safe loader, without the YAML 1.1 rules that silently change what was typed."""

import re
from typing import Any

import yaml

_OCTAL_OR_BASE_60 = re.compile(r"[-+]?(0[\d_]+|.*:.*)")


class _Spelled:
    """A number that keeps its spelling, such as 1.10, for a setting that takes text."""

    spelling: str
    value: float

    def __str__(self) -> str:
        return self.spelling

    def __reduce__(self) -> tuple[type, tuple[float]]:
        """Other processes, such as vLLM's, get the plain number."""
        return type(self.value), (self.value,)


class _SpelledInt(_Spelled, int):
    pass


class _SpelledFloat(_Spelled, float):
    pass


class FaithfulLoader(yaml.SafeLoader):
    """Refuses a repeated key. Dates, 0123 and 12:30 stay text, for the schema to convert."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"the key {key.value} is repeated"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node

    def construct_number(self, node: yaml.ScalarNode) -> object:
        if _OCTAL_OR_BASE_60.fullmatch(node.value):
            return node.value
        is_int = node.tag.endswith(":int")
        value = self.construct_yaml_int(node) if is_int else self.construct_yaml_float(node)
        if str(value) == node.value:
            return value
        number = _SpelledInt(value) if is_int else _SpelledFloat(value)
        number.spelling, number.value = node.value, value
        return number


FaithfulLoader.add_constructor("tag:yaml.org,2002:int", FaithfulLoader.construct_number)
FaithfulLoader.add_constructor("tag:yaml.org,2002:float", FaithfulLoader.construct_number)
FaithfulLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)
