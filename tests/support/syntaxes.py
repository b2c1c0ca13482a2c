"""Small templates with the habits of each family's own, and a reply in each syntax."""

from dataclasses import dataclass

from intel_spec.text.pretrained import wrap
from support.tiny import byte_tokenizer

ARGUMENTS = {"city": 'Zü "r"\n</b>', "days": 3, "more": {"on": True, "tags": ["a"]}}
_JSON = '{"city": "Zü \\"r\\"\\n</b>", "days": 3, "more": {"on": true, "tags": ["a"]}}'
_CALL = f'{{"name": "weather", "arguments": {_JSON}}}'
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer"},
        "more": {"$ref": "#/$defs/More"},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {
        "More": {
            "type": "object",
            "properties": {"on": {"type": "boolean"}, "tags": {"items": {"type": "string"}}},
        }
    },
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "clock"}},
]

_LISTING = (
    "{% for t in tools or () %}{{ t.function.name + ': ' + t.function.description }}"
    "{{ t.function.parameters.properties | tojson }}{% endfor %}"
)


def refusing(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"


def template(body="{{ m.content }}", before=_LISTING, after="<|im_start|>assistant\n"):
    turns = f"{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}\n{body}<|im_end|>{{% endfor %}}"
    return f"{before}{turns}{{% if add_generation_prompt %}}{after}{{% endif %}}"


def each_call(text):
    return f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{text}{{% endfor %}}"


ALTERNATING = refusing("(m.role == 'user') != (loop.index0 % 2 == 0)") + "{{ m.content }}"
_WORDS_OR = "{{ m.content if not m.tool_calls }}"
_SHORT_IDS = refusing("m.tool_call_id and m.tool_call_id | length != 9")


@dataclass(frozen=True)
class Family:
    markers: str  # its control tokens
    template: str
    call: str  # of weather, with ARGUMENTS
    thought: str = "<think>\nHm.\n</think>\n\n"
    header: str = ""  # of an answer in words

    def pretrained(self):
        tokenizer = byte_tokenizer(more=self.markers.split())
        tokenizer.chat_template = self.template
        return tokenizer

    def tokenizer(self):
        return wrap(self.pretrained())


_MISTRAL = "[TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK]"
FAMILIES = {
    "Hermes": Family(
        "<tool_call> </tool_call> <think> </think>",
        template("{{ m.content }}" + each_call("<tool_call>{{ f | tojson }}</tool_call>")),
        f"<tool_call>\n{_CALL}\n</tool_call>",
    ),
    "Hermes taught": Family(
        "", template(ALTERNATING, "{# <think> #}"), f"<tool_call>[{_CALL}]</tool_call>"
    ),
    "QwenXml": Family(
        "<tool_call> </tool_call> <think> </think>",
        template(
            "{{ m.content }}"
            + each_call(
                "<tool_call><function={{ f.name }}>{% for k, v in f.arguments | items %}"
                "<parameter={{ k }}>{{ v }}</parameter>{% endfor %}</function></tool_call>"
            )
        ),
        '<tool_call>\n<function=weather>\n<parameter=city>\nZü "r"\n</b>\n</parameter>\n'
        '<parameter=days>\n3\n</parameter>\n<parameter=more>\n{"on": true, "tags": ["a"]}\n'
        "</parameter>\n</function>\n</tool_call>",
    ),
    "Glm": Family(
        "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value> <think> </think>",
        template(
            "{{ m.content }}"
            + each_call(
                "<tool_call>{{ f.name }}{% for k, v in f.arguments | items %}<arg_key>{{ k }}"
                "</arg_key><arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>"
            )
        ),
        '<tool_call>weather<arg_key>city</arg_key><arg_value>Zü "r"\n</b></arg_value>'
        "<arg_key>days</arg_key><arg_value>3</arg_value><arg_key>more</arg_key>"
        '<arg_value>{"on": true, "tags": ["a"]}</arg_value></tool_call>',
        "<think>Hm.</think>",
    ),
    "Muse": Family(
        "<|start|> <|message|> <|eom|> <|eot|>",
        template(
            "<|message|>{{ m.reasoning_content }}"
            + _WORDS_OR
            + each_call("<atem:function_calls>{{ f }}</atem:function_calls>"),
            after="<|start|>assistant",
        ),
        ' to=weather<|message|><atem:function_calls>\n<atem:invoke name="weather">\n'
        '<atem:parameter name="city">Zü "r"\n</b></atem:parameter>\n'
        '<atem:parameter name="days">3</atem:parameter>\n'
        '<atem:parameter name="more">{"on": true, "tags": ["a"]}</atem:parameter>\n'
        "</atem:invoke>\n</atem:function_calls>",
        " to=self<|message|>Hm.<|eom|><|start|>assistant",
        " to=user<|message|>",
    ),
    "Llama3": Family(
        "<|python_tag|> <|eom_id|> <think> </think>",
        template(
            "{# <|start_header_id|>ipython #}"
            + refusing("m.tool_calls | length > 1")
            + _WORDS_OR
            + each_call('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')
        ),
        _CALL.replace("arguments", "parameters"),
    ),
    "Mistral list": Family(
        _MISTRAL,
        template(_SHORT_IDS + _WORDS_OR + each_call("[TOOL_CALLS][{{ f | tojson }}]")),
        f'[TOOL_CALLS][{_CALL[:-1]}, "id": "abc123xyz"}}]',
        "[THINK]Hm.[/THINK]",
    ),
    "Mistral with ids": Family(
        _MISTRAL,
        template(
            _SHORT_IDS
            + _WORDS_OR
            + each_call("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments }}")
        ),
        f"[TOOL_CALLS]weather[CALL_ID]abc123xyz[ARGS]{_JSON}",
        "[THINK]Hm.[/THINK]",
    ),
    "Mistral": Family(
        _MISTRAL,
        template("{{ m.content }}" + each_call("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments }}")),
        f"[TOOL_CALLS]weather[ARGS]{_JSON}",
        "[THINK]Hm.[/THINK]",
    ),
    "Granite": Family(
        "<|tool_call|>",
        template(before="{# <|start_of_role|> <|tool_call|> <think> #}" + _LISTING),
        f"<|tool_call|>[{_CALL}]",
    ),
    "Phi4": Family(
        "<|tool|> <|/tool|> <|tool_call|> <|/tool_call|> <think> </think>",
        template("{{ m.content }}{{ '<|tool|>' + m.tools + '<|/tool|>' if m.tools }}", ""),
        f"<|tool_call|>[{_CALL}]<|/tool_call|>",
    ),
    "Gemma4": Family(
        '<|tool_call> <tool_call|> <|"|> <|channel> <channel|> <|tool_response>',
        template(each_call("<|tool_call>{{ f }}<tool_call|>") + "{{ m.content }}"),
        '<|tool_call>call:weather{city:<|"|>Zü "r"\n</b><|"|>,days:3,'
        'more:{on:true,tags:[<|"|>a<|"|>]}}<tool_call|>',
        "<|channel>thought\nHm.\n<channel|>",
    ),
    "Lfm2": Family(
        "<|tool_call_start|> <|tool_call_end|> <think> </think>",
        template(),
        '<|tool_call_start|>[weather(city="Zü \\"r\\"\\n</b>", days=3, '
        'more={"on": True, "tags": ["a"]})]<|tool_call_end|>',
    ),
    "Harmony": Family(
        "<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|>",
        template(
            refusing("m.tool_calls and m.content and m.thinking")
            + "<|channel|>final<|message|>{{ m.thinking }}{{ m.content }}"
            + "{{ m.tool_calls[0].function if m.tool_calls }}",
            after="<|start|>assistant",
        ),
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_JSON}",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
    ),
}
