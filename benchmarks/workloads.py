"""The work that the speed benchmark gives to our scripts and to their peers alike."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    title: str
    env_id: str
    num_envs: int
    num_steps: int
    total_timesteps: int
    epochs: int = 4
    minibatches: int = 4
    lstm_size: int = 0
    normalize: bool = False
    script: str = "ppo"
    masks: bool = False
    width: int = 64  # of the two hidden layers
    activation: str = "tanh"

    @property
    def is_atari(self) -> bool:
        return "NoFrameskip" in self.env_id

    def flags(self) -> list[str]:
        """Every setting that changes the amount of work, so that no preset can."""
        no = "" if self.normalize else "no-"
        flags = f"""--env-id {self.env_id} --num-envs {self.num_envs} --num-steps {self.num_steps}
            --total-timesteps {self.total_timesteps} --lstm-size {self.lstm_size} --{no}norm-obs --{no}norm-reward
            --learning-rate 2.5e-4 --no-anneal-lr --gamma 0.99 --gae-lambda 0.95 --ent-coef 0.01 --vf-coef 0.5
            --max-grad-norm 0.5 --hidden-size {512 if self.is_atari else self.width} --eval-episodes 0
            --activation {self.activation}"""
        flags += " --mask-actions" * self.masks + " --preset discrete" * (not self.is_atari)  # the plainest network
        if self.script == "a2c_gae":
            return f"{flags} --no-norm-adv".split()
        flags += f" --update-epochs {self.epochs} --num-minibatches {self.minibatches}"
        return f"{flags} --clip-coef 0.2 --no-clip-vloss --norm-adv".split()


WORKLOADS = {
    "cartpole": Workload("CartPole, 4 x 128, 4 x 4", "CartPole-v1", 4, 128, 30_720),
    "discrete": Workload("CartPole, 16 x 64, 4 x 4, as its preset", "CartPole-v1", 16, 64, 30_720),
    "continuous": Workload(
        "HalfCheetah, 16 x 128, 10 x 8, layers of 256, as its preset",
        *("HalfCheetah-v5", 16, 128, 20_480, 10, 8),
        normalize=True,
        width=256,
        activation="relu",
    ),
    "wide": Workload("CartPole, 256 x 32, 4 x 4", "CartPole-v1", 256, 32, 245_760),
    "cheetah": Workload("HalfCheetah, 1 x 2048, 10 x 32", "HalfCheetah-v5", 1, 2048, 8_192, 10, 32, normalize=True),
    "pong": Workload("Pong, 8 x 128, 4 x 4", "PongNoFrameskip-v4", 8, 128, 4_000),
    "lstm": Workload("CartPole, LSTM of 64, 16 x 128, 4 x 4", "CartPole-v1", 16, 128, 20_480, lstm_size=64),
    "a2c": Workload("A2C, CartPole, 16 x 16", "CartPole-v1", 16, 16, 102_400, script="a2c_gae"),
    "taxi": Workload("Taxi, with masks, 16 x 64, 4 x 4", "Taxi-v4", 16, 64, 30_720, masks=True),
}


# For workers.py: the `continuous` preset's batch, with the plainest network.
ROBOTS = {
    name: Workload(name, name, 16, 128, 0, epochs=10, minibatches=8, normalize=True)
    for name in ("HalfCheetah-v5", "Ant-v5", "Humanoid-v5")
}
