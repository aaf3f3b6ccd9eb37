"""Recurrent PPO. `reset` replaces the update's loop over steps, which episode boundaries otherwise need."""

import torch
from torch import Tensor, nn
from torch.distributions import Categorical

import fused_ntm

ENVIRONMENT_COUNT, ROLLOUT_LENGTH, HIDDEN_SIZE = 16, 64, 32
State = tuple[Tensor, Tensor]


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = fused_ntm.LSTM(3, HIDDEN_SIZE)
        self.head = nn.Linear(HIDDEN_SIZE, 3)  # two logits and the value

    def forward(
        self, observations: Tensor, state: State, is_first: Tensor
    ) -> tuple[Categorical, Tensor, State]:
        hidden, state = self.lstm(observations, state, reset=is_first)  # [T, B, 3] and [T, B]
        output = self.head(hidden)
        return Categorical(logits=output[..., :2], validate_args=False), output[..., 2], state


@torch.no_grad()
def collect_rollout(agent: Agent, state: State) -> list[Tensor]:
    """An episode shows a cue at its first step, and rewards the action that repeats it at its last."""
    cue, is_first = torch.zeros(ENVIRONMENT_COUNT).long(), torch.ones(ENVIRONMENT_COUNT).bool()
    steps = []
    for _ in range(ROLLOUT_LENGTH):
        cue = torch.where(is_first, torch.randint_like(cue, 2), cue)
        is_last = torch.rand(ENVIRONMENT_COUNT) < 0.2
        observation = torch.stack([is_first * (2 * cue - 1), is_first, is_last], 1).float()
        policy, value, state = agent(observation[None], state, is_first[None])
        action = policy.sample()
        reward = (is_last & (action[0] == cue)).float()
        steps.append(
            (observation, is_first, is_last, action[0], policy.log_prob(action)[0], value[0], reward)
        )
        is_first = is_last
    return [torch.stack(column) for column in zip(*steps)]


def estimate_advantages(rewards: Tensor, values: Tensor, is_last: Tensor) -> Tensor:
    """GAE with γ = 0.99 and λ = 0.9. The last step's value bootstraps the rollout."""
    advantages, discounts = torch.zeros_like(rewards), 0.99 * ~is_last
    for step in reversed(range(ROLLOUT_LENGTH - 1)):
        future = values[step + 1] + 0.9 * advantages[step + 1]
        advantages[step] = rewards[step] + discounts[step] * future - values[step]
    return advantages


def train_agent(agent: Agent, iteration_count: int) -> float:
    """Returns the share of the last rollout's episodes that were rewarded."""
    optimizer = torch.optim.Adam(agent.parameters(), 0.01)
    zeros = torch.zeros(1, ENVIRONMENT_COUNT, HIDDEN_SIZE)
    for _ in range(iteration_count):
        rollout = collect_rollout(agent, (zeros, zeros))
        observations, is_first, is_last, actions, log_probs, values, rewards = rollout
        advantages = estimate_advantages(rewards, values, is_last)
        for batch in torch.cat([torch.randperm(ENVIRONMENT_COUNT) for _ in range(4)]).split(4):
            policy, predicted, _ = agent(observations[:, batch], (zeros[:, batch],) * 2, is_first[:, batch])
            ratio = (policy.log_prob(actions[:, batch]) - log_probs[:, batch]).exp()
            advantage = advantages[:, batch]
            objective = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            value_error = predicted - (values + advantages)[:, batch]
            optimizer.zero_grad()
            (0.5 * value_error.square() - objective).mean().backward()
            optimizer.step()
    return (rewards.sum() / is_last.sum()).item()


def main() -> None:
    torch.manual_seed(0)
    print(f"rewarded episodes: {train_agent(Agent(), 12):.0%}")


if __name__ == "__main__":
    main()
