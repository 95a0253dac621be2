"""Shows the model every kind of tool as a plain function, and tells which tool a call is for."""

from typing import Any, NamedTuple

from specc.runtime.values import Json

INPUT = "input"  # A custom tool takes free text. The model gives that as this one argument.
_TEXT = {"type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT]}


class Tool(NamedTuple):
    """A tool as its client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def function_name(name: Any, namespace: object = None) -> Any:
    return f"{namespace}__{name}" if namespace else name


class Toolbox:
    """What is malformed passes through unchanged, so that `Options` names the fault."""

    def __init__(self, tools: Any) -> None:
        self.skipped: list[str] = []  # The types of tools that only their makers' servers know.
        self._origins: dict[str, Tool] = {}
        self._functions = [] if isinstance(tools, list) else tools
        for tool in tools if isinstance(tools, list) else ():
            self._add(tool)

    def origin(self, function: str) -> Tool:
        return self._origins.get(function) or Tool(function)

    def options(self, choice: Any) -> Json:
        """Returns the options `tools` and `tool_choice`."""
        match choice:
            case {"type": "allowed_tools"} if isinstance(self._functions, list):
                match choice.get("allowed_tools", choice):
                    case {"mode": "auto" | "required" as mode, "tools": list(allowed)}:
                        names = {*map(_name_of, allowed)}
                        kept = [f for f in self._functions if self._is_among(f, names)]
                        return {"tools": kept, "tool_choice": mode}
            case {"type": "function" | "custom"} if name := _name_of(choice):
                choice = {"name": name}
        return {"tools": self._functions, "tool_choice": choice}

    def _is_among(self, function: Any, names: set[str]) -> bool:
        return (name := _name_of(function)) in names or self.origin(name).namespace in names

    def _add(self, tool: Any, namespace: str | None = None, preface: str = "") -> None:
        match tool:
            case {"type": "namespace", "name": str(name), "tools": list(tools)} if not namespace:
                for place, own in enumerate(tools):  # The first tool says what they all are for.
                    self._add(own, name, "" if place else str(tool.get("description") or ""))
            case {"type": "custom"}:
                fields = _fields_of(tool)
                about = _paragraphs(fields.get("description"), _grammar_of(fields.get("format")))
                function = {"name": fields.get("name"), "description": about, "parameters": _TEXT}
                self._add_function(function, namespace, preface, is_custom=True)
            case {"type": str(kind)} if kind not in ("function", "namespace"):
                self.skipped.append(kind)
            case {"type": "function"} if namespace:
                self._add_function(_fields_of(tool), namespace, preface, is_custom=False)
            case _:
                self._functions.append(tool)

    def _add_function(
        self, fields: Json, namespace: str | None, preface: str, is_custom: bool
    ) -> None:
        if isinstance(name := fields.get("name"), str):
            fields = fields | {"name": function_name(name, namespace)}
            self._origins[fields["name"]] = Tool(name, namespace, is_custom)
        if preface:
            fields = fields | {"description": _paragraphs(preface, fields.get("description"))}
        self._functions.append({"type": "function", "function": fields})


def _fields_of(tool: Json) -> Json:
    """A chat nests a tool's fields under its type, and the Responses route does not."""
    nested = tool.get(str(tool.get("type", "function")))
    return nested if isinstance(nested, dict) else {k: v for k, v in tool.items() if k != "type"}


def _name_of(tool: Any) -> str:
    fields = _fields_of(tool) if isinstance(tool, dict) else {}
    return str(function_name(fields.get("name", ""), fields.get("namespace")))


def _grammar_of(form: Any) -> str:
    match _fields_of(form) if isinstance(form, dict) else None:
        case {"syntax": str(syntax), "definition": str(definition)}:
            return f"The {INPUT} must follow this {syntax} grammar:\n{definition}"
    return ""


def _paragraphs(*texts: object) -> str:
    return "\n\n".join(map(str, filter(None, texts)))
