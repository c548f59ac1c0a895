"""Train a policy on CartPole, evaluate it, and use it again from a file."""

import jax

import purejaxppo as ppo

training_key, evaluation_key = jax.random.split(jax.random.key(0))
config = ppo.preset("CartPole-v1")

result = ppo.train(training_key, config)
mean_return = ppo.evaluate(evaluation_key, result.policy, config).returns.mean()
print(f"mean return: {mean_return:.0f} of 500")

ppo.save("cartpole.safetensors", result.policy)
policy = ppo.load("cartpole.safetensors")
action = policy.act([0.0, 0.0, 0.1, 0.5])  # the pole is falling to the right
print("the policy pushes", "right" if action == 1 else "left")
