"""A real chat model, fetched by the program from the Hub, on the CPU."""

import pytest
from oracle_server import mean_difference, serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERSATION = [
    {"role": "user", "content": "Why does bread rise? Réponds en 2 phrases, s'il te plaît."},
    {
        "role": "assistant",
        "content": "Yeast feeds on the sugars in the dough and gives off carbon dioxide. The gas "
        "is trapped by a net of gluten, so the loaf swells until the oven's heat sets it.",
    },
    {"role": "user", "content": "Now write a Python function that doubles a recipe."},
]
QUESTIONS = {
    "What is the capital of France?": "paris",
    "What is the largest planet in the solar system?": "jupiter",
    "Who wrote Romeo and Juliet?": "shakespeare",
    "What language do people speak in Spain?": "spanish",
}


def test_sixteen_bits_match_transformers():
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer.apply_chat_template(CONVERSATION, add_generation_prompt=True)["input_ids"]
    with serve(MODEL, "cpu") as client:
        prompt = client.score(ids)
        (reply,) = client.generate([ids], 32, temperature=0)

    def reference(dtype):
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
        with torch.no_grad():
            return model(torch.tensor([reply.ids])).logits[0, :-1].float().log_softmax(-1)

    positions = torch.arange(len(reply.ids) - 1), torch.tensor(reply.ids[1:])
    exact = reference(torch.float32)
    expected = exact[positions].tolist()
    rounding = mean_difference(reference(torch.bfloat16)[positions].tolist(), expected)
    error = mean_difference(prompt.logprobs + reply.logprobs, expected)
    print(f"mean error from FP32: ours {error:.4f}, transformers in BF16 {rounding:.4f}")
    assert error <= 1.5 * rounding

    # Each greedy token is the reference's choice too, or all but tied with it.
    shortfall = (exact.max(-1).values - exact[positions])[len(ids) - 1 :]
    assert shortfall.max() <= 4 * rounding


def test_nvfp4_answers_sensibly():
    with serve(MODEL, "cpu", "--quantize", "nvfp4") as client:
        answers = {question: client.answer(question) for question in QUESTIONS}
    print(answers)
    for question, word in QUESTIONS.items():
        assert word in answers[question].lower()
