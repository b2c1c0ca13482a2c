"""A request's tools, of which some join the conversation only when a block names them."""

from collections.abc import Sequence

from intel_spec.serving.anthropic.protocol import AnyTool, ClientTool, ToolChange, ToolReference
from intel_spec.serving.openai.protocol import Function, LateFunction


class Toolbox:
    """The functions that the model may call, which change as the messages are read."""

    def __init__(self, tools: Sequence[AnyTool], chosen: str | None) -> None:
        """A hosted search cannot load a deferred tool here, so beside one, none is deferred."""
        own = [each for each in tools if isinstance(each, ClientTool)]
        loads_all = any(each.type.startswith("tool_search") for each in tools)
        self._known = {each.name: each.as_function() for each in own}
        self.functions: dict[str, Function] = {
            each.name: self._known[each.name]
            for each in own
            if loads_all or not each.defer_loading or each.name == chosen
        }

    def apply(self, block: ToolChange | ToolReference) -> str:
        """Returns what the model is told in the block's place."""
        tool = block.tool if isinstance(block, ToolChange) else block
        if isinstance(tool, ToolReference):
            name = tool.name
        elif isinstance(tool.definition, ClientTool):
            self._known[name := tool.definition.name] = tool.definition.as_function()
        else:
            return ""
        if block.type == "tool_removal" or name not in self._known:
            return f"The tool {name} is not available."
        function = self._known[name]
        self.functions.setdefault(name, LateFunction(**function.model_dump()))
        return function.announcement()
