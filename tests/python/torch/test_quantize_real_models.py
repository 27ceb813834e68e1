"""Published models of each kind, quantized with the defaults, against their float selves."""

import copy
import shutil
import subprocess
import wave

import numpy as np
import pytest

from tiny_models import PROSE, mean_divergence, nybble_torch, original_model, torch, transformers

SENTENCES = [
    *PROSE.split(". "),
    "A man is playing a guitar on the stage.",
    "Interest rates rose again this quarter, and the markets fell.",
    "Whisk the eggs with the sugar until pale",
    "Hi!",
]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def in_format(model, type):
    """A quantized copy. Nearly all of it must be quantized, so that no test passes because nothing changed."""
    duplicate = copy.deepcopy(model)
    report = nybble_torch.quantize_(duplicate, type)
    assert sum(layer.source_bytes for layer in report.left) < 0.04 * report.source_bytes
    return duplicate


def least_cosine(first, second):
    return float(torch.cosine_similarity(first, second, dim=-1).min())


def test_a_language_model_s_perplexity_and_generation(real_model):
    tokenizer, original = transformers.AutoTokenizer.from_pretrained(real_model), original_model(real_model)
    ids, prompt = (tokenizer(text, return_tensors="pt") for text in (PROSE, "one, two, three, four,"))
    expected = original(**ids, labels=ids.input_ids)
    for type, divergence, perplexity in (("q8_0", 0.003, 1.04), ("q4_k_m", 0.08, 1.1)):
        model = in_format(original, type)
        actual = model(**ids, labels=ids.input_ids)
        assert mean_divergence(expected.logits.numpy(), actual.logits.numpy()) < divergence
        assert (actual.loss - expected.loss).exp() < perplexity
        generated = model.generate(**prompt, max_new_tokens=4, do_sample=False, pad_token_id=0)
        assert tokenizer.decode(generated[0]).startswith("one, two, three, four, five, six")


def test_minilm_through_sentence_transformers(from_hub, needs):
    original = needs("sentence_transformers").SentenceTransformer(from_hub("sentence-transformers/all-MiniLM-L6-v2"))
    expected = original.encode(SENTENCES, convert_to_tensor=True)
    for type, least in (("q8_0", 0.999), ("q4_k_m", 0.97)):
        assert least_cosine(in_format(original, type).encode(SENTENCES, convert_to_tensor=True), expected) > least


def test_bert(from_hub):
    name = from_hub("google-bert/bert-base-uncased")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    original = transformers.AutoModelForMaskedLM.from_pretrained(name)
    inputs = tokenizer(SENTENCES, padding=True, return_tensors="pt")

    def embeddings(model):
        """Two embeddings of each sentence: that of its first token, and the sum over all its tokens."""
        states = model.bert(**inputs).last_hidden_state
        return torch.cat([states[:, 0], (states * inputs.attention_mask[..., None]).sum(1)])

    for type, least in (("q8_0", 0.999), ("q4_k_m", 0.98)):
        model = in_format(original, type)
        fill = transformers.pipeline("fill-mask", model=model, tokenizer=tokenizer)
        assert fill("The capital of France is [MASK].")[0]["token_str"] == "paris"
        assert least_cosine(embeddings(model), embeddings(original)) > least


def test_t5(from_hub):
    name = from_hub("google-t5/t5-small")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    original = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    inputs = tokenizer("translate English to German: The house is wonderful.", return_tensors="pt")
    expected = original.generate(**inputs, max_new_tokens=12)
    assert tokenizer.decode(expected[0], skip_special_tokens=True) == "Das Haus ist wunderbar."
    for type in ("q8_0", "q4_k_m"):
        assert torch.equal(in_format(original, type).generate(**inputs, max_new_tokens=12), expected)


def test_whisper(from_hub, needs, require, tmp_path):
    require(shutil.which("espeak-ng"), "espeak-ng, which speaks the test's sentence, is not on PATH")
    spoken = "The children went to the market in the morning."
    subprocess.run(["espeak-ng", "-s", "140", "-v", "en-us", "-w", tmp_path / "speech.wav", spoken], check=True)
    with wave.open(str(tmp_path / "speech.wav")) as file:
        samples, rate = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15, file.getframerate()
    samples = np.interp(np.arange(0, len(samples), rate / 16000), np.arange(len(samples)), samples)

    name = from_hub("openai/whisper-tiny")
    processor = transformers.AutoProcessor.from_pretrained(name)
    features = processor(samples, sampling_rate=16000, return_tensors="pt").input_features
    original = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    for model in (original, in_format(original, "q8_0"), in_format(original, "q4_k_m")):
        assert processor.decode(model.generate(features, language="en")[0], skip_special_tokens=True).strip() == spoken


def test_vit(from_hub, needs):
    photographs = np.stack(needs("sklearn.datasets").load_sample_images().images)
    pixels = torch.nn.functional.interpolate(
        torch.tensor(photographs).permute(0, 3, 1, 2) / 127.5 - 1, 224, mode="area"
    )
    original = transformers.AutoModelForImageClassification.from_pretrained(from_hub("google/vit-base-patch16-224"))
    expected = original(pixels).logits
    assert original.config.id2label[int(expected[0].argmax())] == "palace"
    for type, least in (("q8_0", 0.999), ("q4_k_m", 0.98)):
        actual = in_format(original, type)(pixels).logits
        assert torch.equal(actual.argmax(-1), expected.argmax(-1))
        assert least_cosine(actual, expected) > least


def test_calibration_about_halves_what_dinov2_loses(from_hub, needs):
    """`-s` prints the least cosines."""
    photographs = torch.tensor(np.stack(needs("sklearn.datasets").load_sample_images().images)).permute(0, 3, 1, 2)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]

    def crops(half):
        """Ten of each photograph. Those of the two halves share no pixel."""
        pixels = (half / 255 - mean) / deviation
        corners = [(top, left) for top in range(0, 201, 50) for left in (0, 96)]
        return [pixels[..., top : top + 224, left : left + 224] for top, left in corners]

    left, right = map(crops, photographs.chunk(2, -1))
    original, images = transformers.AutoModel.from_pretrained(from_hub("facebook/dinov2-small")), torch.cat(right[::3])
    nybble_torch.quantize_(calibrated := copy.deepcopy(original), "q4_k_m", calibration=left)
    expected = original(images).pooler_output
    nybble_torch.quantize_(original, "q4_k_m")
    without, with_it = (least_cosine(model(images).pooler_output, expected) for model in (original, calibrated))
    print(f"{without:.4f} without calibration, and {with_it:.4f} with it")
    assert 1 - with_it < 0.6 * (1 - without)
