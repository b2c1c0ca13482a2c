"""Tells a chat template how hard to think, in the words that it takes."""

from intel_spec.errors import UsageError
from intel_spec.serving.openai.protocol import ChatSettings, Json
from intel_spec.serving.transport.notices import mention
from intel_spec.text.template import ChatTemplate

_OFF = ("none", "no_think", "minimal")
_SCALE = (*_OFF, "low", "medium", "high", "xhigh", "max")


def template_variables(body: ChatSettings, template: ChatTemplate) -> Json:
    """Those that a template lacks change nothing. The request's own have the last word."""
    effort = body.reasoning_effort or (body.think if isinstance(body.think, str) else None)
    variables: Json = {"verbosity": body.verbosity} if body.verbosity else {}
    if effort or body.think is not None:
        variables["enable_thinking"] = body.think is not False and effort not in _OFF
    variables |= body.chat_template_kwargs
    if not effort or "reasoning_effort" not in template.variables - variables.keys():
        return variables
    tried = (variables | {"reasoning_effort": each} for each in _nearest_first(effort))
    variables = next((each for each in tried if _takes(template, each)), variables)
    if (taken := variables.get("reasoning_effort", "its default")) != effort:
        mention(f"The chat template gets {taken} in place of these efforts", [effort])
    return variables


def _nearest_first(effort: str) -> list[str]:
    """Of two that are as near, the greater comes first."""
    if effort not in _SCALE:
        return [effort]
    aim = _SCALE.index(effort) + 0.25
    return sorted(_SCALE, key=lambda each: abs(_SCALE.index(each) - aim))


def _takes(template: ChatTemplate, variables: Json) -> bool:
    told = {name: variables[name] for name in variables.keys() & template.variables}
    try:
        template.render([{"role": "user", "content": "Hi"}], add_generation_prompt=True, **told)
    except UsageError:
        return False
    return True
