"""Where the reasoning ends, for the parser, for stop strings and for grammars."""

import nybble
import pytest
from replies import NO_THINKING, TEMPLATE, Reply, speaking
from tool_use import qwen_call, user

LS = ("sh", {"cmd": "ls"})
CALL = qwen_call(*LS)
EXAMPLE = qwen_call("nothing", {"a": 1})
# In a list, only a piece that is the whole tag is the tag's token.
QUESTION = "The Question: is easy.\n</think>\n\nIt is 4.\nQuestion: next"
LINES = ["a\nb\n", "</think>", "\n", "\nOne.\nTwo."]
SPELLED = ["The tag </think> closes it. More thought.\n", "</think>", "\n\nDone."]
SPELLED_LAST = ["The tag is </th", "ink>", "</think>", "Done."]
REPEATS = ["Hm.\n</think>\n\n</think>\n\nDone.", ["Hm.\n", "</think>", "\n\n</th", "ink>\n\nDone."]]
CLOSES = ["</think>\n\nDone.", "\n</think>\n\nDone."]
KEPT = ["\nDone.", "Write `</think>`.", "</thin"]
OPENS = ["<think>\nHm.\n</think>\n\nDone.", ["<th", "ink>Hm.</th", "ink>Done."]]
CALLS_IN_THOUGHT = [
    ("I will list.", f"I will list.\n{CALL}"),
    ("It`s time.", f"It`s time.\n{CALL}"),
    ("Use `<tool_call>`.", f"Use `<tool_call>`.\n{CALL}"),
    (f"So:\n```\n{EXAMPLE}\n```", f"So:\n```\n{EXAMPLE}\n```\n{CALL}"),
]
QUOTES = f"```\n{CALL}\n```\n</think>"
OPEN_FENCE = f"```\nHm.\n</think>\n\n{CALL}\n```\nls\n```"
MENTION = ["No ", "<tool_call>", " here.", "</think>", "\n\n", '{"a": 1}']
SCRIPTS = [QUESTION, LINES, SPELLED, SPELLED_LAST, *REPEATS, *CLOSES, *KEPT, *OPENS]
SCRIPTS += [QUOTES, OPEN_FENCE, MENTION, *(script for _, script in CALLS_IN_THOUGHT)]
FLAGS = ["--tool-call-parser", "qwen3_coder"]
JSON = {"response_format": {"type": "json_object"}}


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    with speaking(tmp_path_factory.mktemp("model"), SCRIPTS, *FLAGS) as started:
        yield started


def test_stop_strings_apply_to_the_answer(speaker):
    expected = Reply("It is 4.\n", reasoning="The Question: is easy.")
    assert speaker.chat(QUESTION, stop=["Question:"]) == expected
    for stream in (False, True):
        assert speaker.message(QUESTION, stream, stop_sequences=["Question:"]) == expected
    assert speaker.chat(LINES, stop=["\n", "</think>"]) == Reply("One.", reasoning="a\nb")
    assert speaker.chat(REPEATS[0], stop=["\n\n"]) == Reply("Done.", reasoning="Hm.")
    assert speaker.chat(KEPT[2], stop=["thi"], **NO_THINKING) == Reply("</")


def test_stop_strings_apply_to_the_answer_in_python(speaker):
    llm = nybble.LLM(
        str(speaker.model.folder),
        reasoning_parser="qwen3",
        max_model_len=256,
        device="cpu",
        threads=1,
    )
    params = nybble.SamplingParams(stop=["Question:"], temperature=0, skip_special_tokens=False)
    (result,) = llm.chat([user(speaker.model.cue(QUESTION))], params)
    assert result.outputs[0].text == QUESTION.removesuffix("Question: next")


def test_the_reasoning_ends_at_its_token(speaker):
    expected = Reply("Done.", reasoning="The tag </think> closes it. More thought.")
    assert speaker.chat(SPELLED) == expected
    for stream in (False, True):
        assert speaker.message(SPELLED, stream) == speaker.response(SPELLED, stream) == expected
    assert speaker.chat(SPELLED_LAST) == Reply("Done.", reasoning="The tag is </think>")


def test_a_closing_tag_before_the_answer_is_dropped(speaker):
    for script in REPEATS:
        assert speaker.chat(script) == Reply("Done.", reasoning="Hm.")
    for script in CLOSES:
        assert speaker.chat(script, **NO_THINKING) == Reply("Done.")
    for script in KEPT:
        assert speaker.chat(script, **NO_THINKING) == Reply(script)


def test_a_model_opens_its_reasoning_by_the_token(tmp_path):
    template = TEMPLATE.replace("<think>\n", "")
    with speaking(tmp_path, SCRIPTS, *FLAGS, template=template) as speaker:
        assert speaker.chat(OPENS[0], stop=["Hm"]) == Reply("Done.", reasoning="Hm.")
        assert speaker.chat(OPENS[1]) == Reply("".join(OPENS[1]))
        assert speaker.chat(CLOSES[0]) == Reply("Done.")


def test_tags_that_are_special_tokens_are_read_and_other_special_tokens_hidden(tmp_path):
    script = f"A<|endoftext|>B</think>\n\nC<|im_start|>D\n{CALL}"
    with speaking(tmp_path, [script, SPELLED], *FLAGS, special_tags=True) as speaker:
        assert speaker.chat(script) == Reply("CD", [LS], "AB")
        assert speaker.chat(SPELLED).content == "Done."


def test_tags_that_are_not_tokens_are_read_as_text(tmp_path):
    script = ["The Question: is easy.\n</th", "ink>\n", "\nIt is 4.\nQuestion: next"]
    with speaking(tmp_path, [script], *FLAGS, tags=()) as speaker:
        reply = speaker.chat(script, stop=["Question:"])
    assert reply == Reply("It is 4.\n", reasoning="The Question: is easy.")


@pytest.mark.parametrize("fields", [{}, {"strict": True}, {"tool_choice": "required"}, JSON])
@pytest.mark.parametrize(("reasoning", "script"), CALLS_IN_THOUGHT)
def test_a_call_ends_the_reasoning(speaker, fields, reasoning, script):
    assert speaker.chat(script, **fields) == Reply(calls=[LS], reasoning=reasoning)


def test_a_call_that_ends_the_reasoning_is_held_to_its_grammar(speaker):
    tools = {"other": {"type": "object", "additionalProperties": False}}
    choice = speaker.choice(CALLS_IN_THOUGHT[0][1], tools, tool_choice="required", max_tokens=200)
    assert choice.message.tool_calls[0].function.name == "other"


def test_other_grammars_wait_for_the_closing_tag(speaker):
    expected = Reply('{"a": 1}', reasoning="No <tool_call> here.")
    assert speaker.chat(MENTION, {}, **JSON) == expected
    assert speaker.chat(MENTION, tool_choice="none", **JSON) == expected
    assert speaker.chat(MENTION, structured_outputs={"json_object": True}) == expected


def test_code_in_the_reasoning_ends_with_it(speaker):
    assert speaker.chat(QUOTES) == Reply(reasoning=f"```\n{CALL}\n```")
    assert speaker.chat(OPEN_FENCE) == Reply("\n```\nls\n```", [LS], "```\nHm.")
