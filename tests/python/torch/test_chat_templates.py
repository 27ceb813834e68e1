"""A chat template gives the text in nybble's sandbox that it gives in transformers'."""

import importlib.metadata
from datetime import date, datetime

import pytest

from tiny_models import nybble_torch

CALL = {"type": "function", "function": {"name": "find", "arguments": {"z": "<é> & 你", "a": [1, 2.5, True]}}}
CHAT = {
    "conversation": [
        {"role": "user", "content": "Hi\r\n\u2028\x1a\x00 \U0001f600"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
    ],
    "tools": [{"type": "function", "function": {"name": "find"}}],
    "add_generation_prompt": True,
}
TEMPLATES = [
    "{{ messages }} {{ tools }} {{ documents }} {{ add_generation_prompt }} {{ eos_token }} {{ mask_token }}\n",
    "  {% for each in messages %}\n  {{ each.content }}\n  {% if loop.first %}{% break %}{% endif %}\n{% endfor %}\n",
    "{{ messages | tojson }} {{ tools | tojson(indent=2) }} {{ messages[1] | tojson(true, none, (',', ':'), true) }}",
    "{% set a = 1 %}{% generation %}\n{% set a = 2 %}{{ a }}{% endgeneration %}{{ a }}",
    "{% set n = namespace({'a': 1}, self=2) %}{% for _ in tools %}{% set n.a = n.a + 1 %}{% endfor %}{{ n }}",
    "{{ dict([('a', 1)], b=2) }} {{ dict.fromkeys('ab', 0) }} {{ strftime_now('%%') }}",
    {"default": "plain", "tool_use": "with tools"},
]


@pytest.fixture
def tokenizer(converted):
    return nybble_torch.load_tokenizer(converted("gpt2", "q8_0"))


def rendered(tokenizer, template, chat, now=None):
    from nybble.torch._chat import rendering

    tokenizer.chat_template = template
    with rendering(tokenizer, now) as render:
        return render(chat)


@pytest.mark.parametrize("template", TEMPLATES, ids=range(len(TEMPLATES)))
def test_the_text_is_that_of_transformers(tokenizer, template):
    assert rendered(tokenizer, template, CHAT) == tokenizer.apply_chat_template(**CHAT, tokenize=False)


def test_the_time_the_reasoning_and_a_date_from_parquet(tokenizer):
    chat = {"conversation": [{"role": "assistant", "reasoning": "Hm.", "day": date(2020, 2, 3)}]}
    template = "{% set m = messages[0] %}{{ strftime_now('%d %b %Y') }} {{ m.reasoning_content + m.thinking + m.day }}"
    assert rendered(tokenizer, template, chat, datetime(2025, 1, 15)) == "15 Jan 2025 Hm.Hm.2020-02-03"


def test_a_template_gets_no_unchecked_call(tokenizer):
    assert rendered(tokenizer, "{{ namespace(__html__=lipsum) | e }}", CHAT).startswith("&lt;Namespace")
    with pytest.raises(ValueError, match="no attribute 'clear'"):
        rendered(tokenizer, "{{ dict.clear(messages[0]) }}", CHAT)


def test_a_jinja_with_holes_in_its_sandbox_is_refused(tokenizer, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "3.1.5")
    with pytest.raises(ImportError, match=r"jinja2>=3\.1\.6"):
        rendered(tokenizer, "text", CHAT)
