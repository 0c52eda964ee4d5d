//! A model's folder gives the tokens that transformers gives, or an error that names what we lack.

use crate::*;
use serde_json::{Value, json};
use std::fs;
use tempfile::TempDir;

const WORDS: [&str; 8] = ["a", "b", "c", "d", "e", "f", "halt", "end"];
/// The token that follows each: a → b → end, c → d → end, and e → f → halt → d.
const NEXT: [usize; 8] = [1, 7, 3, 7, 5, 6, 3, 7];
const MESSAGE: &str = "{{ messages[0].content }}";

type Stored = (String, Vec<usize>, Vec<f32>);

struct Folder(TempDir);

fn table(module: &str, row: impl Fn(usize, usize) -> f32) -> Stored {
    (format!("{module}.weight"), vec![8, 8], (0..64).map(|cell| row(cell / 8, cell % 8)).collect())
}

fn head(next: [usize; 8]) -> Stored {
    table("lm_head", |token, last| f32::from(next[last] == token))
}

/// All but the head. Its one layer adds nothing.
fn body() -> Vec<Stored> {
    let norms = ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"];
    let zeros = PROJECTIONS.map(|name| table(&format!("model.layers.0.{name}_proj"), |_, _| 0.0));
    let ones = norms.map(|name| (format!("model.{name}.weight"), vec![8], vec![1.0; 8]));
    let embedding = table("model.embed_tokens", |token, column| f32::from(token == column));
    zeros.into_iter().chain(ones).chain([embedding]).collect()
}

impl Folder {
    fn new() -> Self {
        let vocab: Value = WORDS.into_iter().zip(0..).collect();
        let config = json!({"model_type": "llama", "vocab_size": 8, "hidden_size": 8, "intermediate_size": 8,
            "num_hidden_layers": 1, "num_attention_heads": 1, "eos_token_id": 7});
        let tokenizer = json!({"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "end"}});
        Self(TempDir::new().unwrap())
            .with("config.json", config)
            .with("tokenizer.json", tokenizer)
            .with(
                "tokenizer_config.json",
                json!({"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": MESSAGE}),
            )
            .with_tensors("model.safetensors", [body(), vec![head(NEXT)]].concat())
    }

    /// Adds `keys` to a JSON file.
    fn with(self, file: &str, keys: Value) -> Self {
        let stored = fs::read(self.0.path().join(file));
        let mut json: Value =
            stored.map_or(json!({}), |bytes| serde_json::from_slice(&bytes).unwrap());
        json.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
        // Python writes this one bare.
        self.with_text(file, &json.to_string().replace("\"Infinity\"", "Infinity"))
    }

    fn with_text(self, file: &str, text: &str) -> Self {
        fs::write(self.0.path().join(file), text).unwrap();
        self
    }

    fn with_template(self, template: &str) -> Self {
        self.with("tokenizer_config.json", json!({"chat_template": template}))
    }

    fn with_tensors(self, file: &str, tensors: Vec<Stored>) -> Self {
        write_tensors(&self.0.path().join(file), &tensors);
        self
    }

    fn run(&self, flags: &[&str]) -> Output {
        run(
            "generate",
            &[&["--model", self.0.path().to_str().unwrap(), "--device", "flex"], flags].concat(),
        )
    }

    #[track_caller]
    fn answers(self, prompt: &str, want: &str) {
        let output = self.run(&["--temperature", "0", "--max-tokens", "4", "--prompt", prompt]);
        assert_eq!(stdout(output).trim(), want);
    }

    #[track_caller]
    fn fails_with(self, cause: &str) {
        assert_refused(self.run(&["--prompt", "a"]), cause);
    }
}

#[test]
fn the_index_says_which_shard_holds_a_tensor() {
    for (named, want) in [("1.safetensors", "b"), ("2.safetensors", "d")] {
        let (mut first, mut other_next) = (body(), NEXT);
        let second = first.split_off(5);
        other_next[0] = 3;
        let places =
            [(&first, "1.safetensors"), (&second, "2.safetensors"), (&vec![head(NEXT)], named)];
        let map: Value = places
            .iter()
            .flat_map(|(tensors, shard)| tensors.iter().map(move |(name, ..)| (name, *shard)))
            .collect();
        let folder = Folder::new()
            .with_tensors("1.safetensors", [first, vec![head(NEXT)]].concat())
            .with_tensors("2.safetensors", [second, vec![head(other_next)]].concat())
            .with("model.safetensors.index.json", json!({"metadata": {}, "weight_map": map}));
        fs::remove_file(folder.0.path().join("model.safetensors")).unwrap();
        folder.answers("a", want);
    }
}

#[test]
fn a_config_is_read_as_python_writes_it() {
    let with = |keys: Value| Folder::new().with("config.json", keys);
    with(json!({"time_step_limit": [0.0, "Infinity"]})).answers("a", "b");
    with(json!({"rope_theta": "Infinity"})).fails_with("invalid theta");
    let large = format!(
        r#"{{"chat_template": "{MESSAGE}", "model_max_length": 1000000000000000019884624838656}}"#
    );
    Folder::new().with_text("tokenizer_config.json", &large).answers("a", "b");
}

#[test]
fn llama3_scaling_may_have_no_middle_band() {
    let scaling = json!({"rope_type": "llama3", "factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 1.0,
        "original_max_position_embeddings": 64});
    Folder::new().with("config.json", json!({"rope_scaling": scaling})).answers("c a", "b");
}

#[test]
fn generation_config_gives_the_end_tokens_and_the_penalty() {
    let with = |keys: Value| Folder::new().with("generation_config.json", keys);
    Folder::new().answers("e", "f halt d");
    with(json!({"eos_token_id": [7, 6], "num_beams": 1, "min_length": null})).answers("e", "f");
    with(json!({"eos_token_id": 6})).answers("a", "b end end end");
    Folder::new().with("tokenizer_config.json", json!({"eos_token": "halt"})).answers("a", "b");

    // After "a", "d" is a close second to "b".
    let close = table("lm_head", |token, last| {
        if (token, last) == (3, 0) { 0.9 } else { f32::from(NEXT[last] == token) }
    });
    with(json!({"eos_token_id": 7, "repetition_penalty": 1.5}))
        .with_tensors("model.safetensors", [body(), vec![close]].concat())
        .answers("b a", "d");
    with(json!({"no_repeat_ngram_size": 3})).fails_with("sets no_repeat_ngram_size to 3");
}

#[test]
fn a_saved_truncation_or_padding_is_ignored() {
    let truncation =
        json!({"direction": "Right", "max_length": 1, "strategy": "LongestFirst", "stride": 0});
    Folder::new().with("tokenizer.json", json!({"truncation": truncation})).answers("c c a", "b");
    let padding = json!({"strategy": {"Fixed": 8}, "direction": "Right", "pad_to_multiple_of": null, "pad_id": 2,
        "pad_type_id": 0, "pad_token": "c"});
    Folder::new().with("tokenizer.json", json!({"padding": padding})).answers("a", "b");
}

#[test]
fn a_llama_tokenizer_marks_spaces_as_its_config_says() {
    let vocab: Value =
        ["a", "b", "▁a", "d", "▁", "<unk>", "<s>", "</s>"].into_iter().zip(0..).collect();
    let saved = json!({"normalizer": {"type": "Prepend", "prepend": "▁"}, "pre_tokenizer": null,
        "model": {"type": "BPE", "vocab": vocab, "merges": [["▁", "a"]], "byte_fallback": true}});
    let with = |keys: Value| {
        Folder::new()
            .with("tokenizer.json", saved.clone())
            .with(
                "tokenizer_config.json",
                json!({"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>"}),
            )
            .with("tokenizer_config.json", keys)
    };
    // "b" follows "a", and "d" follows "▁a".
    with(json!({})).answers("a", "d");
    with(json!({})).answers("<s>a", "b");
    with(json!({"legacy": true})).answers("<s>a", "d");
    with(json!({"add_prefix_space": false})).answers("a", "b");
    with(json!({"tokenizer_class": "PreTrainedTokenizerFast"})).answers("<s>a", "d");
}

#[test]
fn the_template_is_the_file_or_else_the_default() {
    Folder::new().with_template("c").with_text("chat_template.jinja", MESSAGE).answers("a", "b");
    let named = |name: &str| {
        let templates =
            json!([{"name": "tool_use", "template": "c"}, {"name": name, "template": MESSAGE}]);
        Folder::new().with("tokenizer_config.json", json!({"chat_template": templates}))
    };
    named("default").answers("a", "b");
    named("rag").fails_with("no chat_template is named");
}

#[test]
fn templates_render_as_in_transformers() {
    for template in [
        "{{ messages[0].content.strip() }}",
        "c {% generation %}a{%- endgeneration -%}",
        "{{ 'a' if strftime_now('%d %b %Y').split(' ')[2] | int > 2000 else 'c' }}",
        "a{% if tools is not none or documents is not none or bos_token is defined %} c{% endif %}",
        r#"{{ 'a' if {'z': ['<', 1], 'y': none} | tojson == '{"z": ["<", 1], "y": null}' else 'c' }}"#,
    ] {
        Folder::new().with_template(template).answers("a", "b");
    }
    Folder::new().with_template("{{ raise_exception('no users') }}").fails_with("no users");
}

#[test]
fn special_tokens_reach_the_template_and_the_tokenizer() {
    let ending = || Folder::new().with_template("a {{ pad_token }}");
    ending().with("tokenizer_config.json", json!({"pad_token": "c"})).answers("a", "d");
    ending()
        .with("special_tokens_map.json", json!({"pad_token": {"content": "c"}}))
        .answers("a", "d");
    let added = json!({"added_tokens_decoder": {"2": {"content": "c", "special": true}}});
    Folder::new().with("tokenizer_config.json", added).answers("ac", "d");
}

#[test]
fn a_stored_head_is_used_even_if_the_config_ties_it() {
    let tied = || Folder::new().with("config.json", json!({"tie_word_embeddings": true}));
    tied().answers("a", "b");
    tied().with_tensors("model.safetensors", body()).answers("a", "a a a a");
    let mut only_head = body();
    only_head.last_mut().unwrap().0 = "lm_head.weight".into();
    tied().with_tensors("model.safetensors", only_head).answers("a", "a a a a");
}

#[test]
fn what_we_lack_is_named() {
    for (keys, cause) in [
        (json!({"hidden_act": "relu"}), "hidden_act is \"relu\""),
        (json!({"attention_bias": true}), "q_proj.bias"),
        (json!({"sliding_window": 2}), "sliding_window"),
        (
            json!({"rope_scaling": {"type": "linear", "factor": 2, "partial_rotary_factor": 0.5}}),
            "partial_rotary_factor",
        ),
        (json!({"quantization_config": {"quant_method": "gptq"}}), "quant_method is \"gptq\""),
        (json!({"num_hidden_layers": 0}), "model.layers.0.input_layernorm.weight"),
    ] {
        Folder::new().with("config.json", keys).fails_with(cause);
    }
    Folder::new().with("adapter_config.json", json!({})).fails_with("adapter_config.json");

    let storing = |name: &str| {
        let extra = (format!("model.layers.0.self_attn.{name}"), vec![8], vec![1.0; 8]);
        Folder::new().with_tensors("model.safetensors", [body(), vec![head(NEXT), extra]].concat())
    };
    storing("q_proj.bias").fails_with("q_proj.bias");
    storing("rotary_emb.inv_freq").answers("a", "b");
}

#[test]
fn the_model_says_how_it_is_sampled_unless_a_flag_does() {
    let answers = |keys: Value, flags: &[&str]| {
        let folder = Folder::new().with("generation_config.json", keys);
        let flags = [&["--max-tokens", "12", "--prompt", "a"], flags].concat();
        stdout(folder.run(&flags)) == format!("b{}\n", " end".repeat(11))
    };
    let hot = || json!({"do_sample": true, "temperature": 99});
    assert!(
        answers(json!({}), &[])
            && answers(hot(), &["--top-k", "1"])
            && answers(hot(), &["--temperature", "0"])
    );
    assert!(
        !answers(hot(), &["--seed", "1"])
            && !answers(json!({}), &["--temperature", "99", "--seed", "1"])
    );
}

#[test]
fn a_system_prompt_and_earlier_turns_reach_the_template() {
    // The model answers the last word, which here is the message before the user's.
    let folder = Folder::new().with_template("{{ messages[-2].content }}");
    assert_eq!(stdout(folder.run(&["--system", "c", "--prompt", "a"])), "d\n");

    let model = folder.0.path().to_str().unwrap();
    let mut chat =
        command("generate", &["--model", model, "--device", "flex", "--chat", "--system", "e"]);
    fs::write(folder.0.path().join("turns"), "\u{feff}a\r\n\r\na\r\na").unwrap();
    chat.args(["--max-tokens", "1"]).stdin(fs::File::open(folder.0.path().join("turns")).unwrap());
    assert_eq!(stdout(chat.output().unwrap()), "f\nhalt\nd\n");
}

#[test]
fn a_prompt_is_raw_if_asked_or_with_no_template() {
    assert_eq!(stdout(Folder::new().with_template("c").run(&["--raw", "--prompt", "a"])), "b\n");
    let base = || Folder::new().with("tokenizer_config.json", json!({"chat_template": null}));
    base().answers("a", "b");
    assert_refused(base().run(&["--system", "a"]), "no chat template");
}

#[test]
fn a_file_of_prompts_is_answered_in_order() {
    let folder = Folder::new()
        .with_text("prompts", "\u{feff}e\r\na\r\n\r\nb\r\nc\r\n")
        .with_text("empty", "\n");
    let run = |file: &str| {
        let path = folder.0.path().join(file);
        folder.run(&["--prompts", path.to_str().unwrap(), "--batch", "2", "--max-tokens", "3"])
    };
    let lines: Vec<Value> =
        stdout(run("prompts")).lines().map(|line| line.parse().unwrap()).collect();
    let want = [("f halt d", "length"), ("b", "end"), ("", "end"), ("d", "end")];
    assert_eq!(lines, want.map(|(answer, finish)| json!({"answer": answer, "finish": finish})));
    assert_refused(run("empty"), "has none");
    assert_refused(run("absent"), "cannot read");
}

#[test]
fn a_card_that_the_build_lacks_is_named() {
    use fused_ops_workspace::device::{Backend, Chosen};
    let (flex, drivers) = (Chosen::open(Some(Backend::Flex)).unwrap(), TempDir::new().unwrap());
    assert_eq!(flex.missing_feature(drivers.path(), &[]), None);
    fs::write(drivers.path().join("kfd"), "").unwrap();
    assert!(
        flex.missing_feature(drivers.path(), &[Backend::Cuda]).unwrap().contains("--features rocm")
    );
    assert_eq!(flex.missing_feature(drivers.path(), &[Backend::Rocm]), None);
}

#[test]
fn only_a_seed_makes_an_answer_repeat() {
    let folder = Folder::new().with("generation_config.json", json!({}));
    let flags = ["--temperature", "99", "--max-tokens", "24", "--prompt", "a"];
    let answer = |more: &[&str]| stdout(folder.run(&[&flags, more].concat()));
    assert_ne!(answer(&[]), answer(&[]));
    assert_eq!(answer(&["--seed", "0"]), answer(&["--seed", "0"]));
    let batch = answer(&["--prompt", "a"]);
    let (first, second) = batch.trim().split_once("\n\n").unwrap();
    assert_ne!(first, second);
}

/// The hub is a listener of our own, which must hear nothing.
#[test]
#[cfg_attr(not(feature = "hub"), ignore = "needs the hub feature")]
fn offline_the_cache_alone_is_used() {
    let (hub, cache) =
        (std::net::TcpListener::bind("127.0.0.1:0").unwrap(), TempDir::new().unwrap());
    hub.set_nonblocking(true).unwrap();
    let (repository, commit) = (cache.path().join("models--toy--model"), "0".repeat(40));
    ["refs", "snapshots"]
        .iter()
        .for_each(|part| fs::create_dir_all(repository.join(part)).unwrap());
    fs::write(repository.join("refs/main"), &commit).unwrap();
    fs::rename(Folder::new().0.keep(), repository.join("snapshots").join(commit)).unwrap();
    let generate = |model: &str| {
        let mut command = command(
            "generate",
            &["--model", model, "--device", "flex", "--temperature", "0", "--prompt", "a"],
        );
        command.env("HF_HUB_OFFLINE", "true").env("HF_HUB_CACHE", cache.path());
        command
            .env("HF_ENDPOINT", format!("http://{}", hub.local_addr().unwrap()))
            .output()
            .unwrap()
    };
    assert_eq!(stdout(generate("toy/model")), "b\n");
    assert_refused(generate("toy/other"), "HF_HUB_OFFLINE");
    assert!(hub.accept().is_err());
}

#[test]
#[cfg(not(feature = "hub"))]
fn an_id_needs_the_hub_feature() {
    assert_refused(run("generate", &["--model", "toy/model"]), "--features hub");
}
