"""Images through every API, on a small model whose tokens stand for 8 x 8 pixels."""

import base64
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from harness import CHAT, FIXTURES, PATIENCE, eventually, failure, running_server
from image_files import data_url, picture, png_around, saved, turned
from prompts import assistant, calling, chat_prompt, chat_tokens, jinja, result, system

MODEL = FIXTURES / "qwen35-vision"
PAD = "<|image_pad|>"
WIDE, TALL = saved(picture(48, 24)), saved(picture(24, 32, seed=1))
OTHER_WIDE = saved(picture(48, 24, seed=2))
GIF = saved(picture(), "GIF")


def shown(tokens):
    return f"<|vision_start|>{PAD * tokens}<|vision_end|>"


def image(source):
    url = source if isinstance(source, str) else data_url(source)
    return {"type": "image_url", "image_url": {"url": url}}


def input_image(file):
    return {"type": "input_image", "image_url": data_url(file), "detail": "auto"}


def block(file):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()}
    return {"type": "image", "source": source}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def user(*parts):
    return {"role": "user", "content": [text(p) if isinstance(p, str) else p for p in parts]}


def answer(server, messages, **extra):
    """The log-probabilities of a greedy answer, which any change of a pixel moves."""
    reply = server.chat(messages, extra | {"ignore_eos": True}, logprobs=True)
    return [each.logprob for each in reply.choices[0].logprobs.content]


@pytest.fixture(scope="module")
def seeing():
    with running_server(MODEL, "--max-num-seqs", "4") as server:
        yield server


def test_the_answer_depends_on_the_pixels_and_not_on_their_format(seeing):
    first = answer(seeing, [user(image(WIDE), "What?")])
    assert answer(seeing, [user(image(OTHER_WIDE), "What?")]) != first
    webp = saved(picture(48, 24), "WEBP", lossless=True)
    assert answer(seeing, [user(image(webp), "What?")]) == first
    on_its_side = saved(picture(48, 24).rotate(90, expand=True), exif=turned(6))
    assert answer(seeing, [user(image(on_its_side), "What?")]) == first


def test_every_api_shows_the_same_images_in_messages_and_results(seeing):
    chat = [user(image(WIDE), "a"), calling("ls"), result("ls", [text("b"), image(TALL)])]
    items = [
        {"role": "user", "content": [input_image(WIDE), text("a", "input_text")]},
        {"type": "function_call", "call_id": "ls", "name": "sh", "arguments": '{"cmd": "ls"}'},
        {
            "type": "function_call_output",
            "call_id": "ls",
            "output": [text("b", "input_text"), input_image(TALL)],
        },
    ]
    turns = [
        user(block(WIDE), "a"),
        assistant([{"type": "tool_use", "id": "ls", "name": "sh", "input": {"cmd": "ls"}}]),
        user({"type": "tool_result", "tool_use_id": "ls", "content": [text("b"), block(TALL)]}),
    ]
    prompt = chat_prompt(seeing, chat)
    assert f"user\n{shown(18)}a<|im_end|>" in prompt and f"b{shown(12)}<|im_end|>" in prompt

    extra = {"return_prompt_text": True, "temperature": 0, "ignore_eos": True}
    completion = seeing.chat(chat, extra)
    response = seeing.client.responses.create(
        model="sample", input=items, max_output_tokens=12, extra_body=extra
    )
    message = seeing.anthropic().messages.create(
        model="sample", messages=turns, max_tokens=12, extra_body=extra
    )
    assert completion.prompt_text == response.prompt_text == message.prompt_text == prompt
    assert completion.choices[0].message.content == response.output_text == message.content[0].text
    counts = {
        len(chat_tokens(seeing, chat)),
        completion.usage.prompt_tokens,
        seeing.post("/v1/responses/input_tokens", {"input": items})["input_tokens"],
        seeing.post("/v1/messages/count_tokens", {"messages": turns})["input_tokens"],
    }
    assert len(counts) == 1


def test_qwens_own_template_gets_the_parts(start_server, template_of):
    source = template_of("Qwen--Qwen3.6-27B")
    server = start_server(MODEL, "--chat-template", source)
    messages = [user("a", image(WIDE), image(TALL), "b"), assistant("c"), user(image(WIDE))]
    messages += [calling("ls"), result("ls", [image(TALL), text("d")])]
    given = json.loads(json.dumps(messages))
    given[3]["tool_calls"][0]["function"]["arguments"] = {"cmd": "ls"}
    expected = jinja(source)(messages=given, add_generation_prompt=True, add_vision_id=True)
    expected = expected.replace(PAD, "{}").format(*(PAD * count for count in (18, 12, 18, 12)))
    assert chat_prompt(server, messages, chat_template_kwargs={"add_vision_id": True}) == expected
    assert "[image left out: the chat" in chat_prompt(server, [system([image(WIDE)]), user("a")])


def test_text_that_spells_the_placeholder_stays_text(seeing):
    placeholder = json.loads((MODEL / "config.json").read_text())["image_token_id"]
    messages = [user(shown(3), image(WIDE))]
    assert chat_tokens(seeing, messages).count(placeholder) == 18
    assert len(answer(seeing, messages)) == 12


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (image(GIF), "it is a GIF file"),
        (image(WIDE[:-200]), "the file is cut short"),
        (image(png_around(20000, 20000, 8, 2, False, b"")), "20000 x 20000 pixels"),
        (image("data:image/png;base64,???"), "not base64"),
        (image("screen.png"), "must begin with data:"),
        (image(f"file://{MODEL}/config.json"), "only under --allowed-local-media-path"),
        ({"type": "input_image", "file_id": "file-1"}, "nothing is stored"),
    ],
)
def test_a_bad_image_is_refused_at_first_and_is_a_note_later(seeing, part, cause):
    status, reply, _ = seeing.request(CHAT, {"messages": [user("a", part)]})
    assert (status, reply["error"]["param"]) == (400, "messages[0].content[1]")
    assert cause in reply["error"]["message"]
    earlier = [user(part), assistant("b"), user(image(WIDE))]
    for history in (earlier, [user(image(WIDE)), calling("ls"), result("ls", [part])]):
        prompt = seeing.chat(history, {"return_prompt_text": True}).prompt_text
        assert "[image left out: " in prompt and cause in prompt and prompt.count(PAD) == 18


def test_anthropics_refusal_has_its_own_form(seeing):
    body = {"messages": [user(block(GIF))], "max_tokens": 1}
    status, reply, _ = seeing.request("/v1/messages", body)
    assert (status, reply["type"]) == (400, "error") and "a GIF" in reply["error"]["message"]


def test_a_grammar_can_follow_an_image(seeing):
    reply = seeing.chat([user(image(WIDE))], {"structured_outputs": {"choice": ["cat", "dog"]}})
    assert reply.choices[0].message.content in ("cat", "dog")


def test_a_long_history_goes_on_and_mostly_keeps_its_prefix(start_server):
    server = start_server(MODEL, "--limit-mm-per-prompt", '{"image": 4, "video": 0}')
    history, counts, cached = [], [], []
    for turn in range(8):
        # In all, more than a model without a tower takes in one body.
        history.append(user(image(saved(picture(80, 64, seed=turn)) + bytes(4 << 20))))
        reply = server.chat(history, {"return_prompt_text": True}, max_tokens=1)
        history.append(assistant("ok"))
        counts.append(reply.prompt_text.count(shown(80)))
        cached.append(reply.usage.prompt_tokens_details.cached_tokens >= 160)
    assert counts == [1, 2, 3, 4, 3, 4, 3, 4]
    assert cached[3] and cached[5] and cached[7]
    assert reply.prompt_text.count("[image left out: only the latest images are shown]") == 4
    assert "allows 4" in server.refusal(CHAT, {"messages": [user(*[image(WIDE)] * 5)]})


def test_truncation_leaves_no_part_of_an_image(seeing):
    messages = [user(image(WIDE), image(TALL))]
    whole = len(chat_tokens(seeing, messages))
    for cut, left in [(2, 30), (12, 12)]:
        body = {"messages": messages, "truncate_prompt_tokens": whole - cut, "max_tokens": 1}
        tokens = seeing.post(CHAT, body | {"return_token_ids": True})["prompt_token_ids"]
        assert seeing.post("/detokenize", {"tokens": tokens})["prompt"].count(PAD) == left


def test_the_flag_and_a_request_can_each_ask_for_fewer_pixels(seeing, start_server):
    messages = [user(image(saved(picture(256, 256))))]
    assert chat_prompt(seeing, messages).count(PAD) == 256
    assert chat_prompt(seeing, messages, mm_processor_kwargs={"max_pixels": 1024}).count(PAD) == 16
    small = start_server(MODEL, "--mm-processor-kwargs", '{"max_pixels": 4096}')
    assert chat_prompt(small, messages).count(PAD) == 64 and "scaled down" not in small.log()
    assert answer(small, messages) == answer(
        seeing, messages, mm_processor_kwargs={"max_pixels": 4096}
    )
    body = {"messages": messages, "mm_processor_kwargs": {"crop": True}}
    assert "mm_processor_kwargs.crop is not supported" in small.refusal(CHAT, body)
    assert "crop" in failure("serve", MODEL, "--port", "0", "--mm-processor-kwargs", '{"crop": 1}')


def test_the_log_says_once_that_the_plan_scaled_an_image_down(seeing):
    for _ in range(2):
        larger = {"mm_processor_kwargs": {"max_pixels": 1 << 20}}
        assert (
            chat_prompt(seeing, [user(image(saved(picture(200, 200))))], **larger).count(PAD) == 256
        )
    assert seeing.log().count("200 x 200 pixels is scaled down to 128 x 128") == 1


def test_other_keys_and_salts_decode_an_image_for_themselves(start_server):
    server = start_server(MODEL, "--api-key", "one", "two")
    body = {"messages": [user(image(saved(picture(200, 200))))], "max_tokens": 1}
    body["mm_processor_kwargs"] = {"max_pixels": 1 << 20}
    for key, salt, decodes in [("one", "", 1), ("one", "", 1), ("two", "", 2), ("two", "a", 3)]:
        salted = body | ({"cache_salt": salt} if salt else {})
        server.client_with_key(key).post("/chat/completions", body=salted, cast_to=object)
        assert server.log().count("is scaled down to") == decodes


@pytest.mark.parametrize("flag", ["--language-model-only", '--limit-mm-per-prompt={"image":0}'])
def test_without_the_tower_any_image_is_a_note(start_server, flag):
    prompt = chat_prompt(start_server(MODEL, flag), [user(image(WIDE), image(GIF))])
    assert prompt.count("[image left out: this model reads only text]") == 2


def test_a_file_is_read_under_the_allowed_folder(seeing, start_server, tmp_path):
    (tmp_path / "open").mkdir()
    for name in ("open/a.png", "b.png"):
        (tmp_path / name).write_bytes(WIDE)
    server = start_server(MODEL, "--allowed-local-media-path", tmp_path / "open")
    inside, outside = (f"file://{tmp_path}/open/{name}" for name in ("a.png", "../b.png"))
    assert answer(server, [user(image(inside))]) == answer(seeing, [user(image(WIDE))])
    assert "is not under" in server.refusal(CHAT, {"messages": [user(image(outside))]})


@pytest.fixture
def host():
    """Serves WIDE on loopback. /slow waits for `release`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            mock.paths.append(self.path)
            if self.path == "/slow":
                mock.release.wait(PATIENCE)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(WIDE)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False) as mock:
        mock.request_queue_size = 64
        mock.server_bind()
        mock.server_activate()
        mock.paths, mock.release = [], threading.Event()
        mock.url = f"http://127.0.0.1:{mock.server_port}"
        threading.Thread(target=mock.serve_forever, args=(0.01,)).start()
        yield mock
        mock.release.set()
        mock.shutdown()


def test_loopback_is_not_fetched_by_default(seeing, host):
    assert "no public address" in seeing.refusal(CHAT, {"messages": [user(image(host.url))]})
    assert host.paths == []


def test_slow_fetches_delay_no_other_request(host):
    with (
        running_server(MODEL, "--allowed-media-domains", "127.0.0.1", no_proxy="*") as server,
        ThreadPoolExecutor(20) as pool,
    ):
        by_url = {"type": "image", "source": {"type": "url", "url": host.url + "/slow"}}
        waiting = [pool.submit(answer, server, [user(by_url)]) for _ in range(20)]
        eventually(lambda: len(host.paths) == 16)
        expected = answer(server, [user(image(WIDE))])
        server.chat([user("a")], {"structured_outputs": {"regex": "a+"}})
        assert not any(each.done() for each in waiting)
        host.release.set()
        assert [each.result() for each in waiting] == [expected] * 20
