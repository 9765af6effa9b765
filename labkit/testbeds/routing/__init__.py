"""The routers that SkillOrchestra is compared with."""
