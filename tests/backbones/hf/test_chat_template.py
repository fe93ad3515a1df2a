"""A role's content is found in a text with markers exactly where its messages put it."""

import pytest
import transformers
from chats import CHAT_ML, chat

from backbones import UserError
from backbones.conversation import Conversation
from backbones.hf.chat_parts import ChatWriter
from backbones.hf.chat_template import ChatTemplate

EACH = "{% for m in messages %}"
TEMPLATES = {
    "plain": CHAT_ML,
    "ends with its own token": EACH + "<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}<|eos|>",
    "thinks in its last reply": EACH + "<|start|>{{ m.role }}:"
    "{{ '<think></think> ' if loop.last and m.role == 'assistant' }}{{ m.content }}<|end|>"
    "{% endfor %}",
    "has a default system turn": "{{ '<|start|>system Be kind.<|end|>' if messages[0].role != "
    "'system' }}" + EACH + "<|start|>{{ m.role }} {{ m.content }}<|end|>{% endfor %}",
}


def template_of(folder, source):
    return ChatTemplate(transformers.AutoTokenizer.from_pretrained(folder, chat_template=source))


@pytest.mark.parametrize("source", TEMPLATES.values(), ids=TEMPLATES)
def test_each_role_gets_its_own_content_alone(chat_model, source):
    template = template_of(chat_model, source)
    for system in (None, "S"):
        for count in range(1, 7):
            messages = chat(*"ABCDEF"[:count], system=system)
            written = (writer := ChatWriter(template)).write(Conversation(messages), False)
            string = written.string
            for role in ("user", "assistant"):
                spans = template.content_in(string, role)
                assert spans == writer.spans_of(written, role)
                expected = [turn["content"] for turn in messages if turn["role"] == role]
                assert [string[a:b] for a, b in spans] == expected


def test_roles_that_share_their_markers_are_refused(chat_model):
    template = template_of(chat_model, EACH + "<|start|>{{ m.content }}<|end|>{% endfor %}")
    with pytest.raises(UserError, match="list of messages"):
        template.content_in("<|start|>A<|end|>", "user")
