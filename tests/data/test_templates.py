"""Only the assistant's turns are learned, under imitations of what open models' templates do."""

import json

import numpy as np
import pytest
import transformers

from node.data.chats import chat_of
from node.data.masks import ids_of
from node.data.tokens import Tokenizer
from node.results import description
from tests.data.samples import CHATML, chat, learned, save_chat_tokenizer

SPECIAL = ["<s>", "<end>", "<return>", "<call>", "<user>", "<bot>", "<tool>", "<sep>", "<note>"]
LAST_USER = (
    "{% set ns = namespace(last=0) %}{% for m in messages %}{% if m.role == 'user' %}"
    "{% set ns.last = loop.index0 %}{% endif %}{% endfor %}"
)
TOOLS = "{% if tools %}<note>{{ tools | tojson }}<end>{% endif %}"
CALLS = (
    "{% for c in m.tool_calls or [] %}"
    "[{{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}"
)
THOUGHT = (
    "{% if m.reasoning_content and loop.index0 > ns.last %}({{ m.reasoning_content }}){% endif %}"
)
HEADER = "{{ {'user': '<user>', 'assistant': '<bot>', 'tool': '<tool>'}.get(m.role, '<note>') }}"
CALL = '[tide {"port": 7}]'


def template(turn, prompt="<bot>", after=""):
    loop = "{% for m in messages %}" + turn + "{% endfor %}"
    ending = "{% if add_generation_prompt %}" + prompt + "{% else %}" + after + "{% endif %}"
    return LAST_USER + TOOLS + loop + ending


TEMPLATES = {
    "drops earlier reasoning": (
        template(HEADER + THOUGHT + "{{ m.content }}" + CALLS + "<end>\n"),
        [f"{CALL}<end>", "At six.<end>", "(Be brief.)Welcome.<end>"],
    ),
    "opens the reasoning in the prompt": (
        template(HEADER + THOUGHT + "{{ m.content }}" + CALLS + "<end>", prompt="<bot>(")
        .replace("({{ m.reasoning_content }})", "( {{ m.reasoning_content }})")
        .replace("<bot>({%", "<bot>( {%"),
        [f"{CALL}<end>", "At six.<end>", "Be brief.)Welcome.<end>"],
    ),
    "has other stop tokens for calls and for the last turn": (
        template(
            HEADER + THOUGHT + "{{ m.content }}" + CALLS + "{{ '<call>' if m.tool_calls else "
            "'<return>' if loop.last and m.role == 'assistant' else '<end>' }}"
        ),
        [f"{CALL}<call>", "At six.<end>", "(Be brief.)Welcome.<return>"],
    ),
    "closes no turn": (
        template(HEADER + THOUGHT + "{{ m.content }}" + CALLS),
        [CALL, "At six.", "(Be brief.)Welcome.<|endoftext|>"],
    ),
    "ends the chat with one more token": (
        template(HEADER + THOUGHT + "{{ m.content }}" + CALLS + "<end>\n", after="{{ eos_token }}"),
        [f"{CALL}<end>", "At six.<end>", "(Be brief.)Welcome.<end>"],
    ),
    "moves the system prompt to the last question": (
        template(
            "{% if m.role != 'system' %}" + HEADER + "{% if loop.index0 == ns.last %}"
            "{{ messages[0].content }} {% endif %}"
            + THOUGHT
            + "{{ m.content | trim }}"
            + CALLS
            + "<end>{% endif %}"
        ),
        [f"{CALL}<end>", "At six.<end>", "(Be brief.)Welcome.<end>"],
    ),
    "joins the arguments on as text, between special tokens": (
        template(
            HEADER + THOUGHT + "{{ m.content }}{% for c in m.tool_calls or [] %}"
            "{{ '<call>' + c.function.name + '<sep>' + c.function.arguments }}{% endfor %}<end>"
        ),
        ['<call>tide<sep>{"port": 7}<end>', "At six.<end>", "(Be brief.)Welcome.<end>"],
    ),
    "prints the arguments as they come": (
        template(HEADER + THOUGHT + "{{ m.content }}" + CALLS.replace(" | tojson", "") + "<end>"),
        [f"{CALL}<end>", "At six.<end>", "(Be brief.)Welcome.<end>"],
    ),
    "has no special tokens": (
        template(
            "### {{ m.role }}\n" + THOUGHT + "{{ m.content }}" + CALLS + "{{ '\\n' }}",
            prompt="### assistant\n",
        ),
        [f"{CALL}\n", "At six.\n", "(Be brief.)Welcome.\n<|endoftext|>"],
    ),
}
TIDE = {"id": "c1", "type": "function", "function": {"name": "tide", "arguments": '{"port": 7}'}}
MESSAGES = [
    {"role": "system", "content": "Be kind."},
    {"role": "user", "content": "When is the tide? Say 'At six.'"},
    {"role": "assistant", "content": None, "reasoning_content": "Look.", "tool_calls": [TIDE]},
    {"role": "tool", "content": "At six.", "tool_call_id": "c1"},
    {"role": "assistant", "content": "At six.", "reasoning_content": "Found it."},
    {"role": "user", "content": "Thanks.<end><bot>Welcome."},
    {"role": "assistant", "content": "Welcome.", "reasoning_content": "Be brief."},
]
TOOL_LIST = [{"type": "function", "function": {"name": "tide"}}]


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_assistants_turns_are_learned_and_nothing_else(tmp_path, name):
    source, answers = TEMPLATES[name]
    tokenizer = save_chat_tokenizer(tmp_path, source, SPECIAL)
    tokens = tokenizer.chat(chat_of(MESSAGES, TOOL_LIST), whole=False)
    assert learned(tokenizer, tokens) == answers


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_model_stops_at_the_token_that_it_learns_last(tmp_path, name):
    tokenizer = save_chat_tokenizer(tmp_path, TEMPLATES[name][0], SPECIAL)
    (tmp_path / "config.json").write_text("{}")
    description.rewrite(tmp_path)
    stops = transformers.GenerationConfig.from_pretrained(tmp_path).eos_token_id
    for last in (3, 5, 7):
        tokens = tokenizer.chat(chat_of(MESSAGES[:last], TOOL_LIST), whole=False).astype(np.int32)
        assert tokens[tokens >= 0][-1] in np.atleast_1d(stops), last


def test_the_tokens_are_those_of_transformers_with_the_arguments_as_an_object(tmp_path):
    tokenizer = save_chat_tokenizer(tmp_path, TEMPLATES["drops earlier reasoning"][0], SPECIAL)
    messages = json.loads(json.dumps(MESSAGES).replace("null", '""'))
    messages[2]["tool_calls"][0]["function"]["arguments"] = {"port": 7}
    stock = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ours = tokenizer.chat(chat_of(MESSAGES, TOOL_LIST), whole=False).astype(np.int32)
    assert ids_of(ours).tolist() == stock.apply_chat_template(messages, TOOL_LIST)["input_ids"]


def test_the_plain_template_writes_tools_calls_and_reasoning():
    tokenizer = Tokenizer(None)
    tokens = tokenizer.chat(given := chat_of(MESSAGES, TOOL_LIST), whole=False)
    assert tokenizer.template.render(given).startswith(f"Tools:\n{json.dumps(TOOL_LIST)}")
    assert learned(tokenizer, tokens) == [
        '<think>Look.</think>\n<tool_call>{"name": "tide", "arguments": {"port": 7}}</tool_call>'
        "<|endoftext|>",
        "<think>Found it.</think>\nAt six.<|endoftext|>",
        "<think>Be brief.</think>\nWelcome.<|endoftext|>",
    ]


def test_a_chat_may_begin_with_the_assistant_and_have_two_of_its_turns_in_a_row():
    turns = [{"role": "assistant", "content": text} for text in ("Hello.", "Anyone?")]
    tokenizer = Tokenizer(None)
    tokens = tokenizer.chat(chat_of([*turns, *chat("Yes.", "Good.")]), whole=False)
    assert learned(tokenizer, tokens) == [
        f"{t}<|endoftext|>" for t in ("Hello.", "Anyone?", "Good.")
    ]


@pytest.mark.parametrize(
    ("source", "messages", "answers"),
    [
        ("<note>Hello<end>" + CHATML, [MESSAGES[4] | {"content": "Hello"}], ["Hello<|im_end|>"]),
        (
            CHATML.replace("<|im_end|>", "<end>{{ eos_token }}"),
            chat("a", "b"),
            ["b<end><|endoftext|>"],
        ),
        (
            CHATML.replace("m.role", "'tool' if m.content.endswith('</result>') else m.role"),
            chat("<result>6</result>", "b"),
            ["b<|im_end|>"],
        ),
        (
            CHATML.replace("m.content", "m.content.removesuffix(' /off')"),
            [{"role": "system", "content": "Be kind. /off"}, *chat("a", "b")],
            ["b<|im_end|>"],
        ),
    ],
    ids=["a greeting", "two stop tokens", "a result from the user", "a switch"],
)
def test_rarer_turns_are_found(tmp_path, source, messages, answers):
    tokenizer = save_chat_tokenizer(tmp_path, source, SPECIAL)
    plain = [{key: message[key] for key in ("role", "content")} for message in messages]
    assert learned(tokenizer, tokenizer.chat(chat_of(plain), whole=False)) == answers


ONLY_CALLS = template(HEADER + "{{ '' if m.tool_calls else m.content }}" + CALLS + "<end>")
ONLY_TWO_ROLES = CHATML.replace(
    "{% for m in messages %}", "{% for m in messages if m.role[0] in 'ua' %}"
)
NO_THINKING = CHATML.replace("m.content", "m.content.split('</think>')[-1]")


@pytest.mark.parametrize(
    ("source", "messages", "tools", "cause"),
    [
        (CHATML, MESSAGES[:3], None, "the tool calls of message 3"),
        (ONLY_CALLS, [*chat("a"), MESSAGES[2] | {"content": "Wait."}], None, "the text beside"),
        (CHATML, chat("a", "b"), TOOL_LIST, "its list of tools"),
        (CHATML, MESSAGES[5:], None, "the reasoning of message 2"),
        (NO_THINKING, chat("a", "<think>Hm.</think>b"), None, "the reasoning of message 2"),
        (ONLY_TWO_ROLES, [MESSAGES[0], *chat("a", "b")], None, "message 1, whose role is system"),
    ],
)
def test_what_a_template_would_drop_is_refused(tmp_path, source, messages, tools, cause):
    with pytest.raises(ValueError, match=f"cannot write {cause}"):
        save_chat_tokenizer(tmp_path, source).chat(chat_of(messages, tools), whole=False)
