// A real OpenID provider on loopback:  node provider.cjs PORT JWKS
// It takes whoever confirms a code for the user "ann", so that a test can stand in for the browser.
const { createHash } = require("node:crypto");
const http = require("node:http");
const { pathToFileURL } = require("node:url");

const [port, jwks] = process.argv.slice(2);
const profile = { sub: "248289761001", preferred_username: process.env.ACCOUNT, groups: ["hpc"] };

import(pathToFileURL(require.resolve("oidc-provider"))).then(({ default: Provider }) => {
  const provider = new Provider(`http://127.0.0.1:${port}`, {
    jwks: JSON.parse(jwks),
    clients: [{
      client_id: "besgate",
      token_endpoint_auth_method: "none",
      grant_types: ["urn:ietf:params:oauth:grant-type:device_code"],
      response_types: [],
      redirect_uris: [],
    }],
    features: { deviceFlow: { enabled: true }, devInteractions: { enabled: false } },
    claims: { openid: ["sub"], profile: ["preferred_username", "groups"] },
    conformIdTokenClaims: false,
    cookies: { keys: ["for tests"] },
    findAccount: (_, accountId) => ({ accountId, claims: () => profile }),
  });
  // It has no PKCE for the device flow, so this demands that as Keycloak can.
  const challenges = new Map();
  provider.use(async (ctx, next) => {
    await next();
    const sent = ctx.oidc?.body ?? {};
    let isSound = true;
    if (ctx.oidc?.route === "device_authorization") {
      isSound = sent.code_challenge_method === "S256";
      challenges.set(ctx.body.device_code, sent.code_challenge);
    } else if (ctx.oidc?.route === "token") {
      const digest = createHash("sha256").update(sent.code_verifier ?? "").digest("base64url");
      isSound = digest === challenges.get(sent.device_code);
    }
    if (!isSound) Object.assign(ctx, { status: 400, body: { error: "PKCE is required" } });
  });
  const serve = provider.callback();
  http.createServer(async (request, response) => {
    if (!request.url.startsWith("/interaction/")) return serve(request, response);
    const grant = new provider.Grant({ accountId: profile.sub, clientId: "besgate" });
    grant.addOIDCScope("openid profile");
    const result = { login: { accountId: profile.sub }, consent: { grantId: await grant.save() } };
    await provider.interactionFinished(request, response, result);
  }).listen(port, "127.0.0.1");
});
