"""Hints for the setting names of CleanRL, Stable-Baselines3 and PureJaxRL; see docs/porting.md."""

from collections.abc import Iterable

from purejaxppo.support.names import describe_unknown_name

# For these names the nearest spelling would be missing or misleading.
HINTS = {
    ("env_id", "env_name"): "env, the first argument",
    ("seed",): "the key, as in train(jax.random.key(seed), config)",
    ("lr",): "learning_rate",
    ("n_envs",): "num_envs",
    ("n_steps",): "num_steps",
    ("n_epochs", "update_epochs"): "num_epochs",
    ("batch_size", "minibatch_size"): "num_minibatches, which splits num_envs * num_steps samples",
    ("num_iterations", "num_updates"): "total_timesteps, which is updates * num_envs * num_steps",
    ("clip_coef", "clip_range"): "clip_eps",
    ("clip_vloss", "clip_range_vf"): "vf_clip, which is the clipping range or None",
    ("target_kl",): "kl_stop to end an update early, or kl_target to adapt a penalty",
    ("norm_adv",): "normalize_advantage",
    ("norm_obs",): "normalize_obs",
    ("norm_reward",): "normalize_reward",
    ("normalize_env",): "normalize_obs and normalize_reward",
    ("policy", "features_extractor_class", "features_extractor_kwargs"): "actor and critic",
    ("policy_kwargs", "net_arch"): "hidden_sizes, or actor and critic",
    ("activation_fn",): "activation",
    ("share_features_extractor",): "critic set to 'shared'",
    ("squash_output",): "squash_actions",
    ("optimizer_class", "optimizer_kwargs"): "optimizer, in Python",
    ("max_episode_steps",): "env_params, with max_steps_in_episode",
}
NAMES_WITHOUT_FIELD = (
    *("exp_name", "save_model", "track", "wandb_project_name", "wandb_entity", "tensorboard_log"),
    *("verbose", "debug", "capture_video", "cuda", "device", "stats_window_size"),
    *("clip_obs", "clip_reward", "ortho_init", "normalize_images"),
    *("use_sde", "sde_sample_freq", "full_std", "use_expln", "rollout_buffer_class"),
    *("rollout_buffer_kwargs", "torch_deterministic", "upload_model", "hf_entity"),
)


def describe_unknown_field(kind: str, name: str, known: Iterable[str]) -> str:
    """Return the error message for a field, setting or flag `name` that is not in `known`."""
    key = name.lower().removeprefix("--no-").lstrip("-").replace("-", "_")
    for names, hint in HINTS.items():
        if key in names:
            return f"unknown {kind} {name!r}; use {hint}"
    if key in NAMES_WITHOUT_FIELD:
        return f"unknown {kind} {name!r}; no field corresponds to it, see docs/porting.md"
    return describe_unknown_name(kind, name, known)
