"""Chat templates render as transformers' do, and can neither reach out nor run away."""

from datetime import datetime

import psutil
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from graphmill_models.codecs import templates
from graphmill_models.codecs.templates import ChatTemplate
from graphmill_models.errors import InvalidInput

MESSAGES = [
    {"role": "system", "content": " Be <b>brief</b> \n"},
    {"role": "user", "content": '{{ 7 * 7 }} "\u00e9" </think> rest'},
]
SPECIAL = {"bos_token": "<s>"}


def render(source, messages=MESSAGES):
    return ChatTemplate(source, SPECIAL).render(messages, datetime(2020, 2, 3))


def test_the_idioms_of_published_templates_render_as_in_transformers():
    source = """{{- bos_token }}
{%- set ns = namespace(last=-1) %}
{%- for message in messages[::-1] %}
    {%- if message.role == 'user' and not message.content.startswith('x') %}
        {%- set ns.last = messages|length - 1 - loop.index0 %}
        {%- break %}
    {%- endif %}
{%- endfor %}
{% for message in messages %}
    {% if message['content'] is string and message.get('name') is none %}
<{{ message.role.title() }} {{ ns.last }}>{{ message.content | trim + '!' }}
{{ message.content.split('</think>')[-1].lstrip(' ') }} {{ message | tojson(indent=2) }}
    {% endif %}
{% endfor %}
{% if tools or date_string is defined %}never{% endif %}
{{ messages | selectattr('role', 'equalto', 'user') | list | length }}
{% if add_generation_prompt %}assistant{% endif %}
"""
    chat = {"chat_template": source, "add_generation_prompt": True, **SPECIAL}
    assert render(source) == render_jinja_template([MESSAGES], **chat)[0][0]


def test_the_date_is_the_one_given():
    assert render("{{ strftime_now('%d %b %Y') }}") == "03 Feb 2020"


def test_a_templates_own_refusal_is_passed_on():
    with pytest.raises(InvalidInput, match="roles must alternate"):
        render("{{ raise_exception('roles must alternate') }}")


@pytest.mark.parametrize(
    "reach",
    [
        "{{ messages.__class__.__name__ }}",
        "{{ raise_exception.__globals__.os.getpid() }}",
        "{{ strftime_now['__code__'].co_name }}",
        "{{ (raise_exception | attr('__globals__')).keys() }}",
        "{% include 'pyproject.toml' %}",
    ],
)
def test_a_template_reaches_no_object_and_no_file(reach):
    with pytest.raises(InvalidInput, match="chat template failed"):
        render(reach)


@pytest.mark.parametrize(
    "runaway",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set n = namespace(s=1) %}{% for a in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% for a in range(9999) %}{{ 'x' * 1000 }}{% endfor %}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
    ],
)
def test_a_runaway_fails_its_own_conversation_only(runaway):
    template = ChatTemplate(f"{{% if messages[1] %}}{runaway}{{% endif %}}fine", {})
    with pytest.raises(InvalidInput, match="chat template failed"):
        template.render(MESSAGES, datetime.now())
    assert template.render(MESSAGES[:1], datetime.now()) == "fine"


def test_its_process_has_no_secrets_and_ends_with_it(monkeypatch):
    monkeypatch.setenv("GRAPHMILL_TOKEN", "secret")
    before, template = set(psutil.Process().children()), ChatTemplate("a", {})
    template.render(MESSAGES, datetime.now())
    [process] = set(psutil.Process().children()) - before
    assert templates.__name__ in process.cmdline()
    assert "GRAPHMILL_TOKEN" not in process.environ()
    del template
    assert not process.is_running()


def test_a_process_that_was_killed_while_idle_fails_no_conversation():
    template = ChatTemplate("fine", {})
    template.render([], datetime.now())
    template._process.kill()
    template._process.wait()
    assert template.render([], datetime.now()) == "fine"
